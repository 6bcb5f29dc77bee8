import os

import pytest
from chaos import Broken, Chaos, crashes

from devkit.forked import Job
from devkit.web import serving
from wdsproc.storage.sources import redact


def test_the_chaos_script_passes_a_sound_job_and_notices_a_cut_tar(tmp_path, monkeypatch):
    monkeypatch.setattr("workloads.FAULTY_SHARE", 0.03)
    with serving() as web:
        chaos = Chaos(tmp_path, web, seed=1)
        chaos.attack(out := chaos.begin("hub"))
        chaos.finish(out)
    os.truncate(out / "003.tar", 1024)
    with pytest.raises(Broken, match="003.tar"):
        chaos.inspect(out)


def test_it_notices_a_traceback():
    job = Job([], main=redact)  # which takes no list
    assert job.wait() == 1 and len(crashes(job.err)) == 1
