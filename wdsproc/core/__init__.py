"""Problems, errors, and who this rank is."""
