"""The jobs, each a webdataset pipeline, and how ranks share them."""
