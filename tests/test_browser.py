"""The GAN example's logs, in the real TensorBoard, in a real browser."""

import re
import shutil
import subprocess
import sys
import time
from urllib.parse import quote

import pytest

from tests.examples import scripts

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-3d-apis",  # without WebGL the charts are SVG, which can be inspected
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-software-rasterizer",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE = 180  # seconds, for any one condition
EPOCHS = 5
STEPS = [100, 200]  # at which a run of that length logs histograms and images

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH"),
]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return result


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Of a TensorBoard that serves a short run of the example."""
    folder = tmp_path_factory.mktemp("browser")
    scripts.run("gan.py", "--epochs", EPOCHS, "--log-dir", "runs/gan", cwd=folder)
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", "runs"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    output = folder / "tensorboard.txt"
    with output.open("w") as file:
        server = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file)

    def announced():
        assert server.poll() is None, output.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+/", output.read_text())

    try:
        yield wait_until(announced)[0]
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def browser(address):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        context = chromium.new_context(base_url=address, viewport={"width": 1400, "height": 900})
        context.set_default_timeout(PATIENCE * 1000)

        def has_read_the_run():
            response = context.request.get("data/plugin/scalars/scalars?run=gan&tag=valid/fid")
            return response.ok and len(response.json()) == EPOCHS

        # The server answers before it has read the logs, and a page does not ask again.
        wait_until(has_read_the_run)
        yield context
        chromium.close()


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error.message))
        yield page
    assert errors == []


def card(page, tab, element, tag):
    """Open a tab, filtered to one tag, and find that tag's card."""
    page.goto(f"?tagFilter={quote(f'^{re.escape(tag)}$')}#{tab}")
    return page.locator(element).filter(has_text=tag).first


def wait_for_shapes(shapes, count):
    """Until `count` of these SVG shapes have both a width and a height."""
    drawn = "all => all.map(s => s.getBBox()).filter(box => box.width && box.height).length"
    wait_until(lambda: shapes.evaluate_all(drawn) >= count)


@pytest.mark.parametrize(
    ("tab", "element", "curves", "tag"),
    [
        ("timeseries", "scalar-card", ".series-view > svg path", "train/generator_loss"),
        ("scalars", "tf-scalar-card", ".line-plot path", "critic/gradients/global_norm"),
    ],
    ids=["timeseries", "scalars"],
)
def test_scalars_are_drawn_as_curves(page, tab, element, curves, tag):
    chart = card(page, tab, element, tag)
    if tab == "scalars":  # of two points it takes both for outliers, and then shows 0 to 1
        page.locator("tf-scalar-dashboard").get_by_text("Ignore outliers in chart scaling").click()
    wait_for_shapes(chart.locator(curves), 1)


def test_histograms_have_a_ridge_for_each_step(page):
    chart = card(page, "histograms", "tf-histogram-loader", "generator/weights/project.0.weight")
    ridges = chart.locator("g.histogram path.outline")
    wait_for_shapes(ridges, len(STEPS))
    assert ridges.count() == len(STEPS)


def test_distributions_have_all_eight_bands(page):
    chart = card(page, "distributions", "tf-distribution-loader", "critic/weights/score.0.bias")
    wait_for_shapes(chart.locator("path.area"), 8)


def test_the_latest_samples_are_decoded_and_not_blank(page):
    samples = card(page, "images", "tf-image-loader", "images/valid/generated")
    samples.get_by_text(re.compile(rf"step\s+{STEPS[-1]}")).wait_for()
    image = samples.locator("img")
    wait_until(lambda: image.evaluate("image => image.complete && image.naturalWidth"))
    shades = image.evaluate(
        """image => {
            const {naturalWidth: width, naturalHeight: height} = image;
            const canvas = new OffscreenCanvas(width, height).getContext("2d");
            canvas.drawImage(image, 0, 0);
            return new Set(canvas.getImageData(0, 0, width, height).data).size;
        }"""
    )
    assert shades > 100


def test_the_config_is_shown_as_preformatted_text(page):
    text = card(page, "text", "tf-text-loader", "config").locator("pre").first.inner_text()
    assert f'\n  "epochs": {EPOCHS},\n' in text


def test_the_graph_has_both_networks_and_opens_to_their_layers(page):
    def node(name):
        return page.locator(f'tf-graph-scene g.node[data-name="{name}"] > g.nodeshape')

    page.goto("#graphs")
    node("critic").wait_for()
    for name in ("generator", "generator/Generator"):
        node(name).dispatch_event("dblclick")  # a real one can miss a box that is still growing
    node("generator/Generator/Sequential[enlarge]").wait_for()
