"""vltune.train, evaluate and predict."""

import json
import os
import signal
import sys
import types

import pytest
from support.data import chat, chat_data, write_records
from support.hosts import Process, Processes, wait_until
from support.package import package, python_path
from support.programs import run, train
from support.runs import Job, assert_identical, narrow_model, read_weights

vltune = package()


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with, a comma")
    return dict(
        model_name_or_path=narrow_model(folder / "model"), data_path=[chat_data(folder, 5)], device="cpu"
    )


def test_the_functions_give_what_the_programs_do(flags, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"output_dir: {tmp_path}/ours\nmax_steps: 3\nlogging_steps: 1")
    more = dict(
        lr_scheduler_type="cosine_with_min_lr", freeze_vision_tower=True, shuffle=False, learning_rate=1e-2
    )
    state = vltune.train(config=config, **flags, **more, lr_scheduler_kwargs={"min_lr": 1e-3}, eval_path=None)
    assert "step 3/3" in capsys.readouterr().err
    train(
        config=config, **flags, **more, lr_scheduler_kwargs='{"min_lr": 1e-3}', output_dir=tmp_path / "theirs"
    )
    assert_identical(read_weights(tmp_path / "ours"), read_weights(tmp_path / "theirs"))
    assert state["global_step"] == 3 and state == vltune.train(
        config=config, **flags, **more, lr_scheduler_kwargs={"min_lr": 1e-3}
    )

    assert vltune.evaluate(**flags)["eval_loss"] == json.loads(train("eval", **flags).stdout)["eval_loss"]
    lines = train("predict", **flags, max_new_tokens=2).stdout.split("\n")[:-1]
    assert (
        vltune.predict(**flags, max_new_tokens=2) == [json.loads(line) for line in lines] and len(lines) == 5
    )
    assert vltune.train(dry_run=True, preset="qwen2-vl-tiny") == {}


def test_predict_returns_its_answers_wherever_they_are_written(flags, tmp_path):
    flags = flags | {"max_new_tokens": 2}
    (tmp_path / "run.yaml").write_text(f"output_file: {tmp_path}/answers.jsonl")
    answers = vltune.predict(**flags, config=tmp_path / "run.yaml")
    assert len(answers) == 5 and answers == vltune.predict(**flags)
    (answer,) = vltune.predict(**flags, prompt="Who?")
    assert answer["prediction"] + "\n" == train("predict", **flags, prompt="Who?").stdout


def test_errors_are_exceptions(flags, tmp_path):
    with pytest.raises(vltune.UsageError, match="learning_rate"):
        vltune.train(**flags, lerning_rate=1)
    bad = write_records(tmp_path / "a.jsonl", [chat("<image>?", "Yes.")])
    with pytest.raises(vltune.Error, match=f"^{bad}:1: 1 <image> mark") as caught:
        vltune.evaluate(**flags | {"data_path": bad})
    assert type(caught.value) is vltune.Error
    with pytest.raises(vltune.Stopped, match="step 1 is saved"):
        vltune.train(**flags, output_dir=tmp_path / "out", max_run_minutes=1e-9)


def test_a_notebook_gets_one_bar(flags, tmp_path, monkeypatch, capsys):
    """The stand-in has IPython's signatures."""
    drawn = []

    def display(forms, raw, display_id):
        drawn.append(["new", forms["text/html"]])
        return types.SimpleNamespace(update=lambda forms, raw: drawn.append(["again", forms["text/html"]]))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    vltune.train(**flags, output_dir=tmp_path, max_steps=3, logging_steps=1)
    assert [how for how, _ in drawn] == ["new", "again", "again"]
    assert '<progress value="3" max="3">' in drawn[-1][1] and "loss" in drawn[-1][1]
    log = capsys.readouterr().err
    assert "Memory plan" in log and "step 1/3" not in log


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["as a notebook may", "as a terminal does"])
def test_an_interrupt_saves_first(flags, tmp_path, send):
    given = json.dumps(dict(flags, output_dir=tmp_path, max_steps=10**6, logging_steps=1), default=str)
    script = "import json, signal, sys, vltune; signal.signal(2, signal.default_int_handler); "
    script += "vltune.train(**json.loads(sys.argv[1]))"
    job = Job(tmp_path, **flags)
    with Processes() as processes:
        python = processes.add(Process([sys.executable, "-c", script, given], python_path()))
        wait_until(job.logged)
        send(python.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in python.finish(-signal.SIGINT) and not python.session()
    assert job.checkpoints()[-1] == job.logged()[-1]["step"]


def test_importing_it_takes_no_pytorch():
    run(sys.executable, "-c", "import sys, vltune; assert 'torch' not in sys.modules", env=python_path())
