"""The HTML page that `report` writes.

Read `facts.py` first, which has the record of all that the page can show. `gathering.py` fills that record
from an output folder, and `findings.py` draws the conclusions for the top of the page. `render.py` then fills
in the template `report.html`, whose histograms `chart.py` lays out.
"""
