from dataclasses import replace

import pytest

from cmbrl.steps.cache import SHARED_STAGES, StepCache
from cmbrl.steps.job import Job
from tests.support import ROLES, quick


def test_a_job_on_shared_steps_runs_only_the_others_and_gives_the_same_result(hospitals, tmp_path):
    values = {"data.source": str(hospitals), "latent.encoder": "x", "predictor.learner": "linear"}
    cache, params = StepCache(tmp_path / "cache"), quick(ROLES, values)
    cache.run_all(Job(quick(ROLES, values, {"predictor.folds": 3})), "verify")
    shared, alone = cache.run_all(Job(params)), Job(params).run_all()
    assert not set(shared.seconds) & set(SHARED_STAGES)
    assert shared.evaluation.metrics == alone.evaluation.metrics


def test_a_key_follows_what_the_step_reads_and_the_context(tmp_path):
    cache, params = StepCache(tmp_path), quick()
    wider, moved = quick({"latent.hidden": 64}), quick({"data.source": "moved.csv"})
    assert cache.key("prepare", params) == cache.key("prepare", wider)
    assert cache.key("verify", params) != cache.key("verify", wider)
    assert cache.key("prepare", params) != cache.key("prepare", moved)
    by_content = replace(cache, context={"data.source": "a digest"})
    assert by_content.key("prepare", params) == by_content.key("prepare", moved)
    assert by_content.key("prepare", params) != cache.key("prepare", params)


def test_a_folder_appears_whole_and_is_written_once(tmp_path):
    cache, folder = StepCache(tmp_path), tmp_path / "step"

    def interrupted(new):
        (new / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.create(folder, interrupted)
    assert not folder.exists()
    for name in ("whole", "again"):
        cache.create(folder, lambda new, name=name: (new / name).touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
