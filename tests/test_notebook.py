"""Cells, run in a real kernel. Its outputs are read as a front end would show them."""

import ast
import base64
from html.parser import HTMLParser
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from tests.support import decode_png, read_events

pytestmark = pytest.mark.slow

IMPORTS = """
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.metrics import Loss
from ignite_tb_ext import *
torch.set_num_threads(1)
torch.manual_seed(0)
x, loss_fn = torch.randn(32, 4), torch.nn.CrossEntropyLoss()
data = list(zip(x.split(8), x[:, :3].argmax(1).split(8)))
def steps(sink, tag="train/loss"):
    return [step for step, _ in sink.scalars.get(tag, [])]
"""
MODEL = """
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))  # for the doctor to find
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
evaluator = create_evaluator(model, {"loss": Loss(loss_fn)})
"""
TRAINER = "trainer = create_trainer(model, optimizer, loss_fn)\n"
SINK = "sink = MemorySink()\n"
TRAIN = """
Monitor(sink, model, optimizer, evaluator, loss_every=2, stats_every=4).attach(trainer)
Validate(evaluator, data).attach(trainer)
GradientClipping(1.0).attach(trainer)
EpochTable().attach(trainer)
LivePlot().attach(trainer)
Doctor(sink).attach(trainer)
PredictionTable(sink, views.Number(), views.Label(range(3)), n=2).attach(evaluator)
start = len(sink.records)
trainer.run(data, max_epochs=2);
"""
LOGGED = "sorted((record.tag, record.step) for record in sink.records[start:])"


class Page(HTMLParser):
    """The rows of each table in a cell's outputs, the tags, and all the text."""

    def __init__(self, outputs):
        super().__init__()
        self.tables, self.tags, self.text, self._in_cell = [], [], "", False
        self.feed("".join(output.get("text/html", "") for output in outputs))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.tables[-1][-1][-1] += data


class Notebook:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def run(self, code, cell=None):
        """The cell's outputs by MIME type, after all updates. JupyterLab sends `cell`, its id."""
        metadata = {} if cell is None else {"cellId": cell}
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        outputs, places = {}, {}
        while True:
            message = self.client.get_iopub_msg(timeout=240)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if kind == "status" and content["execution_state"] == "idle":
                return list(outputs.values())
            if kind == "error":
                raise RuntimeError(content["evalue"])
            if kind == "update_display_data":
                outputs[places[content["transient"]["display_id"]]] = content["data"]
            elif kind == "stream":
                outputs[len(outputs)] = {content["name"]: content["text"]}
            elif "data" in content:
                places[content.get("transient", {}).get("display_id")] = len(outputs)
                outputs[len(outputs)] = content["data"]

    def value(self, expression):
        return ast.literal_eval(self.run(expression)[-1]["text/plain"])

    def page(self, code):
        return Page(self.run(code))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=str(folder))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield Notebook(client, folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel):
    kernel.run(IMPORTS + MODEL + TRAINER + SINK)
    return kernel


@pytest.mark.parametrize(
    "made",
    [
        "",
        SINK,
        TRAINER,
        "trainer = create_supervised_trainer(model, optimizer, loss_fn)\n",
        MODEL + TRAINER + SINK,
    ],
    ids=["nothing", "sink", "trainer", "ignites trainer", "everything"],
)
def test_a_cell_that_is_run_again_shows_and_logs_what_it_did_the_first_time(made, notebook):
    seen = []
    for _ in range(3):
        outputs = notebook.run(made + TRAIN)
        (table,) = Page(outputs).tables
        (picture,) = (output["image/png"] for output in outputs if "image/png" in output)
        assert [row[0] for row in table] == ["epoch", "1", "2"]
        assert table[0] == ["epoch", "train_loss", "valid_loss", "time"]
        assert decode_png(base64.b64decode(picture)).std() > 0
        assert not any("stdout" in output for output in outputs)
        seen.append(notebook.value(LOGGED))

    assert seen[0] == seen[1] == seen[2]
    assert [step for tag, step in seen[0] if tag == "train/loss"] == [2, 4, 6, 8]
    assert [step for tag, step in seen[0] if tag == "valid/loss"] == [4, 8]
    assert not list(notebook.folder.glob("*.png"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_sink_that_a_cell_has_closed_does_not_stop_its_next_run(is_edited, notebook):
    cell = f"""
with TensorBoardSink(f"runs/{is_edited}/{{name}}") as sink:
    Monitor(sink, loss_every=2).attach(trainer)
    trainer.run(data)
"""
    for name in ("first", "second"):
        notebook.run(f"name = {name!r}")
        notebook.run(cell + f"# {name}" * is_edited)
        events = read_events(notebook.folder / "runs" / str(is_edited) / name)
        assert [event.step for event in events.Scalars("train/loss")] == [2, 4]


def test_every_handler_takes_the_place_of_its_like(notebook):
    """All on one trainer, with some that would be refused a second time."""
    notebook.run(f"""
import pathlib, sys
sys.path.insert(0, {str(Path(__file__).parent.parent)!r})
from tests.contracts.scenario import Scenario
from tests.contracts.table import TOGETHER
scenario = Scenario(pathlib.Path("every"))
""")
    cell = """
for row in TOGETHER:
    handler, engine = row.build(scenario, sink)
    handler.attach(engine)
engines = scenario.trainer, scenario.evaluator
[sorted(type(h).__name__ for h in Run(engine).handlers(Handler)) for engine in engines]
"""
    first = notebook.value(cell)
    assert {"AutoResume", "MixedPrecision", "EMA"} < set(first[0])
    assert notebook.value(cell) == first
    assert notebook.value("scenario.run().trainer.state.epoch") == 2


def test_an_edited_cell_is_known_by_its_id(notebook):
    notebook.run("LossLogger(sink, every=1).attach(trainer)", cell="a")
    notebook.run("LossLogger(sink, every=2).attach(trainer)\ntrainer.run(data)", cell="a")
    assert notebook.value("steps(sink)") == [2, 4]


def test_a_copied_line_replaces_its_original(notebook):
    line = "LossLogger(sink, every=2).attach(trainer)\nEpochTable().attach(trainer)\n"
    notebook.run(line, cell="a")
    assert len(Page(notebook.run(line + "trainer.run(data);", cell="b")).tables) == 1
    assert notebook.value("steps(sink)") == [2, 4]


def test_handlers_that_are_meant_to_differ_all_stay(notebook):
    notebook.run("a, b, c = MemorySink(), MemorySink(), MemorySink()")
    for _ in range(2):
        notebook.run("for each in (a, b):\n    LossLogger(each, every=2).attach(trainer)", "loop")
    for name in ("c", "sink"):
        notebook.run(f"current = {name}")
        notebook.run("LossLogger(current, every=2).attach(trainer)", cell=name)
    for tag in "xy":
        notebook.run(f"tag = {tag!r}\nSamples(a, lambda: 1, 4, tag).attach(trainer)")
    for event in ("STARTED", "COMPLETED"):
        notebook.run(f"Samples(a, lambda: 1, tag='z').attach(\n    trainer, Events.{event}\n)")
    notebook.run("trainer.run(data)")
    assert notebook.value("[steps(each) for each in (a, b, c, sink)]") == [[2, 4]] * 4
    assert notebook.value("[steps(a, tag) for tag in 'xyz']") == [[4], [4], [0, 4]]


@pytest.mark.parametrize("made", ["", TRAINER])
def test_a_handler_from_another_cell_can_be_attached_again(made, notebook):
    notebook.run("logger = LossLogger(sink, every=4)")
    for _ in range(2):
        notebook.run(made + "logger.attach(trainer)\ntrainer.run(data)")
    assert notebook.value("steps(sink)") == [4, 4]
    with pytest.raises(RuntimeError, match="already attached"):
        notebook.run("logger.attach(trainer)\nlogger.attach(trainer)")


def test_a_class_that_the_cell_defines_again_is_the_same_class(notebook):
    cell = """
class Mine(Observer):
    def observe(self, engine):
        self.sink.scalar("mine", 1, self.iteration(engine))
Mine(sink).attach(trainer)
"""
    for code in (cell, cell, "trainer.run(data)"):
        notebook.run(code)
    assert notebook.value("steps(sink, 'mine')") == [4]


def test_findings_are_tables_and_still_a_list_and_text(notebook):
    def codes(code):
        tables = notebook.page(code).tables
        return [row[0] for table in tables if table[0][0] == "code" for row in table[1:]]

    notebook.run("doctor = Doctor()\ndoctor.attach(trainer)\ntrainer.run(data)")
    notebook.run("found = preflight(trainer, data, verbose=False)")
    for code in ("preflight(trainer, data)", "found", "found[0]", "doctor.findings"):
        assert codes(code) == ["activation_before_loss"]
    assert codes("doctor.report()") == ["activation_before_loss"]
    assert notebook.value("isinstance(found, list) and isinstance(doctor.report(), str)")
    notebook.run("import pickle")
    copies = "pickle.loads(pickle.dumps([found, doctor.report()]))"
    assert notebook.value(f"[type(copy).__name__ for copy in {copies}]") == ["list", "str"]
    assert notebook.run("doctor.report()")[0]["text/plain"].startswith("1 finding in 4 iterations")


def test_summaries_and_interpretations_are_tables(notebook):
    page = notebook.page("summary(model, x)")
    assert page.tables[0][1] == ["0", "Linear", "[32, 4]", "[32, 3]", "15", "yes"]
    assert "15 parameters: 15 trainable" in page.text

    notebook.run("""
echo = Engine(lambda engine, batch: batch)
judge = ClassificationInterpretation(["cat", "dog"])
judge.attach(echo)
echo.run([(torch.tensor([[0.0, 0.0], [0.0, 9.0], [0.0, 1.0]]), torch.zeros(3, dtype=int))])
""")
    (table,) = notebook.page("judge.most_confused()").tables
    assert table == [["actual", "predicted", "count"], ["cat", "dog", "2"]]
    losses, mistakes = notebook.page("judge").tables
    assert losses == [["index", "loss"], ["1", "9.00012"], ["2", "1.31326"], ["0", "0.693147"]]
    assert mistakes == table
    assert not notebook.page("Interpretation(loss_fn)").tables


def test_a_table_shows_its_pictures_and_text_stays_text(notebook):
    text = "<b>a</b> & $x$ </td><script>"
    rows = f"[{{{text!r}: {text!r}, 'picture': torch.ones(3, 8, 8)}}] + [{{}}] * 999"
    page = notebook.page(f"sink.table('t', {rows}, 0)\nsink.tables['t'][0][1]")

    assert page.tables[0][:2] == [[text, "picture"], [text, ""]]
    assert len(page.tables[0]) == 501
    assert "The first 500 of 1,000 rows" in page.text
    assert not {"b", "script"} & {tag for tag, _ in page.tags}
    (source,) = (attributes["src"] for tag, attributes in page.tags if tag == "img")
    assert (decode_png(base64.b64decode(source.partition(",")[2])) == 255).all()


def test_progress_is_one_output_that_is_updated_in_place(notebook):
    code = "Progress().attach(trainer); Validate(evaluator, data).attach(trainer)\n"
    [output] = notebook.run(code + "trainer.run(data, max_epochs=3);")
    page = Page([output])
    assert ("progress", {"value": "1.0"}) in page.tags
    assert page.text.strip().startswith("12/12 updates")
    assert "valid after 12 updates: loss" in page.text
