import copy
import gc
import io
import shutil
import tracemalloc

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, ModelCheckpoint
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext import DatasetArtifact, ModelArtifact, WandbSink, log_dataset, log_model
from tests.support import assert_identical, batches, mlp, sgd, steps
from tests.wandb_run import offline_run, read_run

pytestmark = pytest.mark.filterwarnings("error:.*[cC]ould not")
TAG = "artifacts/model"
SCORES = [0.1, 0.9, 0.5]


class Training:
    """Three epochs, of which the second scores best."""

    def __init__(self):
        self.model, self.weights = mlp(), {}
        self.trainer = tb.create_trainer(self.model, sgd(self.model), nn.CrossEntropyLoss())
        self.evaluator = tb.create_evaluator(self.model)
        tb.Validate(self.evaluator, batches()).attach(self.trainer)
        self.evaluator.add_event_handler(Events.EPOCH_COMPLETED, self.score)

    def score(self):
        epoch = self.trainer.state.epoch
        self.evaluator.state.metrics.update(accuracy=SCORES[epoch - 1], loss=torch.tensor(epoch))
        self.trainer.state.metrics["loss"] = -epoch
        self.weights[epoch] = copy.deepcopy(self.model.state_dict())

    def best(self, folder, **options):
        checkpoint = Checkpoint({"model": self.model}, folder, score_name="accuracy", **options)
        self.evaluator.add_event_handler(Events.COMPLETED, checkpoint)
        return checkpoint

    def run(self):
        self.trainer.run(batches(), max_epochs=3)


def loaded(artifact):
    (file,) = artifact.files.values()
    return torch.load(file, weights_only=True)


@pytest.fixture
def pets(tmp_path):
    for name in ("labels.csv", "cats/1.png", "cats/models/2.png", "models/best.pt"):
        path = tmp_path / "my pets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "my pets"


@pytest.mark.parametrize("on", ["trainer", "evaluator"])
@pytest.mark.parametrize("options", [{"n_saved": 3}, {"filename_pattern": "best.pt"}])
def test_the_best_file_goes_up_with_the_metrics_of_its_moment(on, options, tmp_path):
    training = Training()
    checkpoint = training.best(tmp_path / "saved", **options)
    with offline_run(tmp_path) as run:
        handler = ModelArtifact(WandbSink(), checkpoint, metadata={"k": 1}, description="best")
        handler.attach(getattr(training, on))
        training.run()
    (artifact,) = read_run(tmp_path).artifacts

    assert (artifact.name, artifact.type) == (f"run-{run.id}-model", "model")
    assert (artifact.description, artifact.is_input) == ("best", False)
    assert list(artifact.files) == [checkpoint.last_checkpoint.name]
    assert_identical(loaded(artifact), training.weights[2])
    moment = {"iteration": 8, "epoch": 2, "accuracy": 0.9, "score": 0.9, "loss": 2, "k": 1}
    # The trainer's metrics were set during the evaluation.
    assert artifact.metadata == moment | {"train/loss": -2}


def test_without_a_score_the_last_file_is_recorded_even_if_saved_at_the_very_end(sink, tmp_path):
    training = Training()
    checkpoint = ModelCheckpoint(tmp_path, n_saved=None)
    ModelArtifact(sink, checkpoint).attach(training.trainer)
    when = Events.ITERATION_COMPLETED(every=5) | Events.COMPLETED
    training.trainer.add_event_handler(when, checkpoint, {"model": training.model})
    training.run()

    [(step, artifact)] = sink.files[TAG]
    assert (step, artifact.metadata["iteration"], artifact.metadata["accuracy"]) == (12, 12, 0.5)
    assert_identical(loaded(artifact), training.weights[3])


def test_the_moment_of_the_best_file_survives_a_checkpoint(sink, tmp_path):
    first, file = Training(), io.BytesIO()
    handler = ModelArtifact(sink, checkpoint := first.best(tmp_path))
    handler.attach(first.trainer)
    first.run()
    torch.save(handler.state_dict(), file)

    second = Training()
    (tmp_path / "again").mkdir()
    resumed = second.best(tmp_path / "again")
    shutil.copy(checkpoint.last_checkpoint, tmp_path / "again")
    resumed.load_state_dict(checkpoint.state_dict())
    handler = ModelArtifact(sink, resumed)
    handler.attach(second.trainer)
    handler.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.trainer.load_state_dict({"iteration": 9, "epoch_length": 4, "max_epochs": 3})
    second.run()

    (_, one), (_, other) = sink.files[TAG]
    assert other.metadata == one.metadata


def test_without_a_checkpoint_the_model_is_saved_and_no_temporary_file_stays(tmp_path):
    training = Training()
    folders = []

    class Watching(tb.Sink):
        def write(self, record):
            folders.append(record.value.path)

    with offline_run(tmp_path), tb.TensorBoardSink(tmp_path / "tb") as board:
        ModelArtifact([WandbSink(), board, Watching()], name="my model!").attach(training.trainer)
        training.run()
    (artifact,) = read_run(tmp_path).artifacts

    assert (artifact.name, artifact.metadata["accuracy"]) == ("my-model", 0.5)
    assert_identical(loaded(artifact), training.weights[3])
    assert_identical(torch.load(tmp_path / "tb/artifacts/model-12/model.pt"), training.weights[3])
    gc.collect()
    assert not folders[0].exists()


def test_several_models_are_saved_without_their_wrappers_names(sink):
    first, second, trainer = mlp(), mlp(seed=1), Engine(lambda engine, batch: None)
    wrapped = nn.Sequential(torch.compile(second[0]), *second[1:])
    ModelArtifact(sink, model={"a": nn.DataParallel(first), "b": wrapped}).attach(trainer)
    trainer.run([0])
    files = sink.files[TAG][0][1].files
    assert_identical(torch.load(files["a.pt"]), first)
    assert_identical(torch.load(files["b.pt"]), second)


def test_on_an_event_each_new_file_is_recorded_once(sink, tmp_path):
    training = Training()
    ModelArtifact(sink, training.best(tmp_path)).attach(training.trainer, Events.EPOCH_COMPLETED)
    training.run()
    assert steps(sink.files[TAG]) == [4, 8]


def test_a_checkpoint_that_never_saved_is_warned_of(sink, tmp_path):
    training = Training()
    ModelArtifact(sink, Checkpoint({"model": training.model}, tmp_path)).attach(training.trainer)
    with pytest.warns(UserWarning, match="has saved no file"):
        training.run()


def test_a_model_that_cannot_be_found_is_refused(sink):
    with pytest.raises(TypeError, match="model="):
        ModelArtifact(sink, {"a": mlp()})
    with pytest.raises(ValueError, match="DiskSaver"):
        ModelArtifact(sink, Checkpoint({"model": mlp()}, lambda *_: None))
    ModelArtifact(sink).attach(trainer := Engine(lambda engine, batch: None))
    with pytest.raises(RuntimeError, match="cannot tell what to record"):
        trainer.run([0])


def test_a_folder_is_an_input_of_the_run_without_its_hidden_files(pets, tmp_path):
    for name in (".env", ".git/config", "cats/.DS_Store"):
        (pets / name).parent.mkdir(exist_ok=True)
        (pets / name).write_text(name)
    (pets / "cats" / "loop").symlink_to(pets)
    training = Training()
    with offline_run(tmp_path):
        handler = DatasetArtifact(WandbSink(), pets, metadata={"v": 2}, description="Pets")
        handler.attach(training.trainer)
        training.run()
        training.run()
    (artifact,) = read_run(tmp_path).artifacts

    assert (artifact.name, artifact.type, artifact.is_input) == ("my-pets", "dataset", True)
    assert (artifact.metadata, artifact.description) == ({"v": 2}, "Pets")
    expected = ["cats/1.png", "cats/models/2.png", "labels.csv", "models/best.pt"]
    assert {name: file.read_text() for name, file in artifact.files.items()} == {
        name: name for name in expected
    }


def test_a_missing_or_empty_folder_raises_before_training_starts(pets, sink):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        DatasetArtifact(sink, pets / "absent")
    for exclude, error, message in [
        (["cats", "models", "labels.csv"], ValueError, "no files, apart from hidden or excluded"),
        ("models", FileNotFoundError, "does not exist"),
    ]:
        training = Training()
        DatasetArtifact(sink, pets, exclude=exclude).attach(training.trainer)
        if error is FileNotFoundError:
            shutil.rmtree(pets)
        with pytest.raises(error, match=message):
            training.run()
        assert training.trainer.state.iteration == 0


def test_outside_a_run_files_go_to_the_active_wandb_run_and_are_streamed(pets, tmp_path):
    large = tmp_path / "large.pt"
    with large.open("wb") as file:
        file.truncate(32 << 20)
    with pytest.raises(RuntimeError, match=r"wandb\.init"):
        log_model(large)
    with offline_run(tmp_path) as run:
        log_dataset(pets, "pets", {"v": 1}, "all", exclude=())
        tracemalloc.start()
        log_model(large, metadata={"accuracy": torch.tensor(0.5)})
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        with pytest.raises(FileNotFoundError):
            log_model(tmp_path / "absent.pt")
    dataset, model = read_run(tmp_path).artifacts

    assert (dataset.name, dataset.is_input, len(dataset.files)) == ("pets", True, 4)
    assert (model.name, model.metadata) == (f"run-{run.id}-model", {"accuracy": 0.5})
    assert model.files["large.pt"].stat().st_size == 32 << 20
    assert peak < 8 << 20


def test_outside_a_run_the_users_rows_and_charts_are_left_alone(pets, tmp_path):
    with offline_run(tmp_path) as run:
        run.log({"mine": 1}, step=1)
        log_model(pets / "models")
        log_dataset(pets)
        run.log({"mine": 2}, step=2)
    saved = read_run(tmp_path)
    assert (saved.series("mine"), saved.axes) == ([(1, 1), (2, 2)], {})
    assert len(saved.artifacts) == 2


def test_exclusions_may_be_paths_or_none(pets, sink):
    for exclude in (None, pets / "cats", ["cats/", pets / "models"]):
        log_dataset(pets, exclude=exclude, sink=sink)
    counts = [len(artifact.files) for _, artifact in sink.files["artifacts/dataset"]]
    assert counts == [4, 2, 1]
    with pytest.raises(TypeError, match="exclude must be paths"):
        DatasetArtifact(sink, pets, exclude=[1])


def test_a_model_may_go_by_position(sink):
    ModelArtifact(sink, model := mlp()).attach(trainer := Engine(lambda engine, batch: None))
    trainer.run([0])
    assert_identical(loaded(sink.files[TAG][0][1]), model)


def reporting(**metrics):
    """An evaluator whose metrics are these, and whose accuracy is its batch."""
    return Engine(lambda engine, batch: engine.state.metrics.update(metrics, accuracy=batch))


def test_an_evaluator_that_the_user_runs_is_found_through_the_score(sink, tmp_path):
    trainer, evaluator = Engine(lambda engine, batch: None), reporting(loss=7)
    checkpoint = Checkpoint({"model": mlp()}, tmp_path, score_name="accuracy")
    score_function = checkpoint.score_function
    evaluator.add_event_handler(Events.COMPLETED, checkpoint)

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        evaluator.run([SCORES[trainer.state.epoch - 1]])
        evaluator.run([0.0])  # on other data, before anybody has looked

    (handler := ModelArtifact(sink, checkpoint)).attach(trainer)
    trainer.run([0], max_epochs=3)
    handler.detach(trainer)

    expected = {"iteration": 2, "epoch": 2, "loss": 7, "accuracy": 0.9, "score": 0.9}
    assert sink.files[TAG][0][1].metadata == expected
    assert checkpoint.score_function is score_function


@pytest.mark.parametrize("options", [{}, {"score_name": "accuracy"}])
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_evaluators_the_one_that_saves_gives_the_metrics(order, options, sink, tmp_path):
    trainer, evaluators = Engine(lambda engine, batch: None), [reporting(loss=1), reporting(loss=2)]
    for evaluator in evaluators[::order]:
        tb.Validate(evaluator, [0.5]).attach(trainer)
    checkpoint = Checkpoint({"model": mlp()}, tmp_path, **options)
    evaluators[0].add_event_handler(Events.COMPLETED, checkpoint)
    ModelArtifact(sink, checkpoint).attach(trainer)
    trainer.run([0])
    assert sink.files[TAG][0][1].metadata["loss"] == 1


def test_between_two_evaluators_there_is_no_guessing(sink):
    training = Training()
    tb.Validate(reporting(), [0.0]).attach(training.trainer)
    ModelArtifact(sink).attach(training.trainer)
    with pytest.warns(UserWarning, match="evaluator="):
        training.run()
    assert "accuracy" not in sink.files[TAG][0][1].metadata


@pytest.mark.parametrize(("epochs", "evaluated_at"), [(2, None), (3, 2)])
def test_metrics_of_earlier_weights_say_so(epochs, evaluated_at, sink):
    trainer = Engine(lambda engine, batch: None)
    ModelArtifact(sink, mlp()).attach(trainer)
    tb.Validate(reporting(), [0.5], every_epochs=2).attach(trainer)
    trainer.run([0], max_epochs=epochs)
    metadata = sink.files[TAG][0][1].metadata
    assert (metadata["accuracy"], metadata.get("evaluated_at")) == (0.5, evaluated_at)


def test_two_handlers_on_one_checkpoint_do_not_wrap_it_again_and_again(sink, tmp_path):
    training = Training()
    checkpoint, seen = training.best(tmp_path), set()
    for name in ("one", "other"):
        ModelArtifact(sink, checkpoint, name=name).attach(training.evaluator)
    training.trainer.on(Events.EPOCH_COMPLETED)(lambda: seen.add(checkpoint.score_function))
    training.run()
    assert len(seen) == 1
    assert [artifact.metadata["accuracy"] for _, artifact in sink.files[TAG]] == [0.9, 0.9]


def test_two_models_of_one_step_are_both_kept(tmp_path):
    models = [torch.nn.Linear(4, 3) for _ in range(2)]
    trainer = Engine(lambda engine, batch: None)
    with tb.TensorBoardSink(tmp_path) as sink:
        for model in models:
            tb.ModelArtifact(sink, model=model).attach(trainer)
        trainer.run([0])
    kept = [torch.load(file)["bias"].tolist() for file in tmp_path.rglob("model.pt")]
    assert sorted(kept) == sorted(model.bias.tolist() for model in models)
