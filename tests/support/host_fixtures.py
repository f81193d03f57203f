"""A pytest plug-in with the fixtures that the tests of hosts, feeds and the cache share."""

import pytest

from support.data import chat_data
from support.hosts import Processes
from support.inspecting import tiny_model


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The model and data flags for 23 training and 7 evaluation records."""
    folder = tmp_path_factory.mktemp("data")
    paths = {"data_path": chat_data(folder, 23), "eval_path": chat_data(folder, 7, name="eval")}
    return {"model_name_or_path": tiny_model("qwen2-vl"), **paths}


@pytest.fixture(scope="session")
def expected(data):
    """The first 200 steps from a child. An epoch has 5 steps and 14 packs."""
    with Processes() as started:
        return started.feed(**data).all(steps=200)
