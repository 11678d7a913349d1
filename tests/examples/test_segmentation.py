import numpy as np
import pytest
import torch

from tests.examples.scripts import run
from tests.support import read_events, read_scalars
from tests.wandb_run import read_run

pytestmark = pytest.mark.slow


def test_with_no_account_masks_config_and_model_reach_an_offline_run(tmp_path):
    logs, home = tmp_path / "logs", str(tmp_path / "home")
    no_account = dict.fromkeys(
        ["WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"]
    )
    folders = dict.fromkeys(["HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], home)
    (tmp_path / "home").mkdir()
    arguments = ["--wandb", "--epochs", 2, "--log-dir", logs]
    result = run("segmentation.py", *arguments, cwd=tmp_path, environment=no_account | folders)
    saved = read_run(logs)

    assert "offline, since you are not logged in" in result.stdout
    step, miou = saved.series("valid/miou")[-1]
    assert miou > 0.2  # calling everything background gives under 0.1
    assert read_scalars(logs)["valid/miou"][-1] == (step, pytest.approx(miou))
    assert "valid/predictions" in read_events(logs).Tags()["images"]

    [(table_step, table)] = saved.tables("valid/predictions")
    wanted, made = (
        np.stack([cell["masks"][column] for cell in table[column]])
        for column in ("target", "prediction")
    )
    assert (table_step, len(wanted)) == (step, 12)
    assert (wanted == made)[wanted != 255].mean() > 0.8
    assert table["target"][0]["classes"][0] == "background"

    assert saved.config["epochs"] == 2
    (model,) = saved.artifacts
    (file,) = model.files.values()
    assert model.metadata["miou"] == miou
    assert len(torch.load(file, weights_only=True)["last.bias"]) == 11


def test_two_ranks_start_one_run(tmp_path):
    arguments = ["--wandb", "--epochs", 1, "--log-dir", tmp_path]
    staging = {"WANDB_DATA_DIR": str(tmp_path / "staged")}
    result = run("segmentation.py", *arguments, cwd=tmp_path, ranks=2, environment=staging)
    saved = read_run(tmp_path)

    assert result.stdout.count("W&B is offline") == 1
    assert saved.config["world_size"] == 2
    [(_, table)] = saved.tables("valid/predictions")
    assert {index % 2 for index in table["index"]} == {0, 1}  # from both ranks' shares
