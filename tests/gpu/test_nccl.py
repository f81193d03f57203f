"""Two NCCL ranks on one card, when a rank dies, and with the settings that change what travels."""

import pytest
from support.gpu import DEVICE, MARKS
from support.hosts import Processes, wait_until
from support.launchers import as_own_host
from support.runs import Job, assert_identical, random_model

pytestmark = MARKS

COMMON = {"device": DEVICE, "full_determinism": True, "memory_limit_gib": 8, "pack_tokens": 200}


def job_of(folder, model, ranks, **flags):
    return Job(folder, model_name_or_path=model, per_device_train_batch_size=6 // ranks, **COMMON, **flags)


def test_a_killed_rank_is_named_and_the_same_command_ends_as_if_unbroken(tmp_path):
    model = random_model(tmp_path / "model")
    flags = dict(max_steps=12, save_steps=2, zero_stage=3, offload_optimizer=True, recomputation=2, fp8=True)
    unbroken = job_of(tmp_path / "unbroken", model, 2, **flags).run_ranks(2, env=as_own_host)
    job = job_of(tmp_path / "broken", model, 2, **flags)
    with Processes() as processes:
        ranks = job.start(processes, 2, as_own_host)
        wait_until(lambda: (job.folder / "checkpoint-2").exists(), seconds=60)
        ranks[1].kill()
        assert "rank 1 died" in ranks[0].finish(1)
    assert "Resuming from" in job.run_ranks(2, env=as_own_host).log
    assert job.history() == unbroken.history()
    assert_identical(job.weights(), unbroken.weights())


@pytest.mark.parametrize("stage", [0, 3])
def test_bf16_gradients_are_reduced(tmp_path, stage):
    """Each side rounds in its own way. A share that was lost or doubled would move the norm far more."""
    model, flags = (
        random_model(tmp_path / "model"),
        dict(max_steps=4, state_precision="bf16", zero_stage=stage),
    )
    alone = job_of(tmp_path / "alone", model, 1, **flags).run()
    job = job_of(tmp_path / "ranks", model, 2, **flags).run_ranks(2, env=as_own_host)
    assert job.column("loss") == pytest.approx(alone.column("loss"), rel=0.01)
    assert job.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=0.05)


def test_generating_between_steps_changes_no_weight(tmp_path):
    """Its graphs are recorded while the update's weights are still being gathered."""
    model, flags = random_model(tmp_path / "model"), dict(max_steps=4, zero_stage=2, val_size=4, eval_steps=1)
    plain = job_of(tmp_path / "plain", model, 2, **flags).run_ranks(2, env=as_own_host)
    scored = job_of(tmp_path / "scored", model, 2, metrics="cer", max_new_tokens=8, **flags)
    scored = scored.run_ranks(2, env=as_own_host)
    assert len(scored.column("eval_cer")) == 4
    assert_identical(scored.weights(), plain.weights())
