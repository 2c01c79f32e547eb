import json

import pytest


@pytest.fixture
def job_file(tmp_path):
    def write(job, name="job.json"):
        path = tmp_path / name
        path.write_text(json.dumps(job if isinstance(job, dict) else job.to_dict()))
        return path

    return write
