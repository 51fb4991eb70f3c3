"""The inspector's page in Chromium, against `inspect --json`."""

import jax
import numpy as np
import pytest
import treescope
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import llm_jax
from llm_jax import units
from tests.browser.conftest import write_page
from tests.browser.reading import (
    assert_shows_device,
    chosen_device,
    contrast,
    device_field,
    numbers_in,
    picture,
    pixels,
    shown_leaves,
)
from tests.tiny_models import mesh_of, tiny_config, tiny_model

pytestmark = pytest.mark.browser

QUERY = "decoder/layers/attention/query/kernel"  # fsdp cuts its rows, and tensor its columns
DOWN = "decoder/layers/feed_forward/down/kernel"  # and the other way round
PHONE = {"width": 375, "height": 667}


def is_in_the_window(page, element):
    box, window = element.bounding_box(), page.viewport_size
    return 0 <= box["x"] <= window["width"] - box["width"] and 0 <= box["y"] <= window["height"] - box["height"]


def spot(element, across, down):
    box = element.bounding_box()
    return {"x": across * box["width"], "y": down * box["height"]}


def test_the_figures_are_those_of_the_json(show, written):
    page, report = show(written.file), written.report
    leaves, shown = {leaf["path"]: leaf for leaf in report["leaves"]}, shown_leaves(page)
    for path, leaf in leaves.items():
        assert shown[path]["shape"] == f"{units.shape(leaf['shape'])} {leaf['dtype']}"
        assert (
            f"shard {units.shape(leaf['shard_shape'])} {units.size(leaf['bytes_per_device'])}" in shown[path]["shard"]
        )
        assert shown[path]["axes"].count("→") == np.not_equal(leaf["shape"], leaf["shard_shape"]).sum()
    page.locator(".replicated summary").click()
    for table, key in (("largest", "bytes_per_device"), ("replicated", "wasted_bytes_per_device")):
        rows = [row.split("\t") for row in page.locator(f".{table} tbody tr").all_inner_texts()]
        assert [row[0] for row in rows] == report[f"{table}_leaves"]
        assert all(units.size(leaves[path][key]) in figures for path, *figures in rows)
    assert page.locator(".verdict").count() == bool(report["verdict"])


def test_the_first_screen_of_a_phone_says_that_it_does_not_fit(show, tmp_path):
    file, report = write_page(tmp_path / "page.html", "llama3-70b", "--hardware", "v5e-256", "mesh.fsdp=256")
    page, verdict = show(file, **PHONE), report["verdict"]
    words = page.locator(".verdict").inner_text()
    assert words.startswith("Does not fit on v5e-256") and verdict["advice"] in words
    assert units.size(verdict["peak_bytes"] - verdict["usable_bytes"]) in words
    assert all(units.size(count) in words for count in verdict["memory_bytes"].values() if count)
    assert is_in_the_window(page, page.locator(".verdict"))


def test_search_finds_a_path_or_a_part_of_one(show, written):
    page, paths = show(written.file), [leaf["path"] for leaf in written.report["leaves"]]
    page.locator(".tree summary").first.click()  # What is folded away is found too.
    for typed, found in [
        (QUERY, [QUERY]),
        (f" params.{QUERY.replace('/', '.').upper()} ", [QUERY]),
        ("ward/do", [path for path in paths if "forward/down/" in path]),
        ("scale layers", [path for path in paths if "scale" in path and "layers" in path]),
        ("[(*", []),
        ("", paths),
    ]:
        page.get_by_label("Search").fill(typed)
        assert list(shown_leaves(page)) == found
        assert page.locator(".found").inner_text().startswith(str(len(found) or "none"))
    page.get_by_label("Search").fill("nothing")
    page.locator(".largest button").first.click()
    assert is_in_the_window(page, picture(page, written.report["largest_leaves"][0]))


def test_the_field_chooses_a_device_and_refuses_one_that_is_not_there(show, written):
    page, report = show(written.file), written.report
    last = int(np.prod(list(report["mesh"].values()))) - 1
    assert_shows_device(page, report, 0)
    for device in (last, last * 3 // 4):
        device_field(page).fill(str(device))
        assert_shows_device(page, report, device)
    before = shown_leaves(page)
    for typed, nearest in (("9999", last), ("-1", 0), ("2.2", 2)):
        device_field(page).fill(typed)
        assert page.locator(".place").inner_text() == f"There is no device {typed}. The nearest is {nearest}."
        assert shown_leaves(page) == before


def test_a_block_lists_all_its_holders(show, tmp_path):
    file, report = write_page(tmp_path / "page.html", "gpt3-175b", "mesh={data: 16, fsdp: 4, tensor: 8}")
    page = show(file)
    device_field(page).fill("301")
    assert_shows_device(page, report, 301)
    shown = shown_leaves(page)
    assert shown[QUERY]["holders"] == "held by 13–493 in steps of 32"
    assert shown["decoder/positions/table"]["holders"].startswith("held by 8–15, 40–47, ")
    picture(page, QUERY).hover(position=spot(picture(page, QUERY), 0.99, 0.01))
    assert numbers_in(page.get_by_role("tooltip").inner_text().splitlines()[0]) == list(range(7, 512, 32))


def test_the_device_is_kept_from_leaf_to_leaf(show, saved_run):
    page = show(saved_run.file)
    device_field(page).fill("4")
    picture(page, QUERY).click(position=spot(picture(page, QUERY), 0.25, 0.75))
    assert_shows_device(page, saved_run.report, 6)  # It still has data 1, of which the picture says nothing.
    picture(page, DOWN).hover(position=spot(picture(page, DOWN), 0.25, 0.75))
    assert page.get_by_role("tooltip").inner_text().startswith("devices 1, 5\n")
    picture(page, DOWN).click(position=spot(picture(page, DOWN), 0.75, 0.25))
    page.mouse.move(0, 0)
    assert_shows_device(page, saved_run.report, 6)
    outline, whole = picture(page, DOWN).locator(".chosen").bounding_box(), picture(page, DOWN).bounding_box()
    assert outline["x"] - whole["x"] == pytest.approx(whole["width"] / 2, abs=2)
    assert outline["y"] - whole["y"] == pytest.approx(0, abs=2)


def test_a_picture_of_experts_has_them_one_below_another(show, sparse):
    page, path = show(sparse.file), "decoder/layers/feed_forward/experts/up/kernel"
    picture(page, path).click(position=spot(picture(page, path), 0.75, 0.6))  # the fifth of 8 rows of blocks
    assert page.locator(".place").inner_text() == "device 5: data 0, fsdp 0, expert 1, sequence 0, tensor 1"
    assert shown_leaves(page)[path]["held"] == "device 5: [:, 4:8, 0:1024, 7168:14336]"
    fills = picture(page, path).locator("rect[fill]").evaluate_all("all => all.map(each => each.getAttribute('fill'))")
    assert len(set(fills)) == len(fills) == 16


def test_the_title_counts_active_and_trained_parameters_and_frozen_leaves_are_marked(show, sparse):
    page, report = show(sparse.file), sparse.report
    counts = f"({report['active_parameters']:,} active, {report['trained_parameters']:,} trained)"
    assert counts in page.locator("h1").inner_text()
    marked = page.locator(".leaf", has=page.get_by_text("frozen", exact=True))
    paths = marked.evaluate_all("leaves => leaves.map(leaf => leaf.dataset.path)")
    assert paths == [leaf["path"] for leaf in report["leaves"] if "lora" not in leaf["path"]]


def test_the_keyboard_reaches_every_picture_and_any_block(show, pod):
    page = show(pod.file)
    device_field(page).focus()
    reached = set()
    for _ in range(page.locator(".tree :is(svg, summary)").count()):
        page.keyboard.press("Tab")
        reached.add(page.evaluate("document.activeElement.closest('figure')?.dataset.path"))
    matrices = {leaf["path"] for leaf in pod.report["leaves"] if leaf["path"].endswith(("kernel", "table"))}
    assert reached - {None} == matrices

    page.get_by_label("Search").fill(QUERY)
    page.keyboard.press("Enter")
    keys = ("ArrowUp", "ArrowDown", "ArrowRight", "Shift+ArrowDown", "End", "ArrowDown", "ArrowUp", "Home", "ArrowDown")
    for key, device in zip(keys, (0, 1, 1, 17, 255, 255, 254, 0, 1), strict=True):
        page.keyboard.press(key)
        assert chosen_device(page) == device, key
    page.get_by_label("Search").fill("")
    assert_shows_device(page, pod.report, 1)


def test_a_finger_picks_one_of_256_blocks(show, pod):
    page = show(pod.file, **PHONE, has_touch=True, is_mobile=True)
    leaf = page.locator(f'[data-path="{QUERY}"]')
    picture(page, QUERY).tap(position=spot(picture(page, QUERY), 0.5, 0.53))
    assert 128 <= chosen_device(page) < 144 and page.get_by_role("tooltip").is_hidden()
    leaf.get_by_label("Later blocks").tap()
    block = leaf.get_by_role("button", name="157")
    block.tap()
    assert_shows_device(page, pod.report, 157)
    assert min(block.bounding_box()["width"], block.bounding_box()["height"]) >= 24
    assert picture(page, QUERY).locator(".chosen").bounding_box()["height"] >= 6


def test_a_narrow_window_cuts_nothing_off(show, written):
    page = show(written.file, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    heights = page.locator("figure svg").evaluate_all("all => all.map(svg => svg.getBoundingClientRect().height)")
    assert min(heights) > 100
    picture(page, QUERY).evaluate("svg => svg.scrollIntoView({block: 'end'})")
    for corner in (0.02, 0.98):
        picture(page, QUERY).hover(position=spot(picture(page, QUERY), corner, corner))
        assert is_in_the_window(page, page.get_by_role("tooltip"))
    assert is_in_the_window(page, device_field(page))


@pytest.mark.parametrize(("path", "along"), [(QUERY, 0), (DOWN, 1)])
def test_an_axis_of_size_one_draws_no_cut(show, pod, path, along):
    page = show(pod.file)
    image = pixels(picture(page, path).screenshot())
    inside = np.moveaxis(image, along, 0)[12:-2, 2:-2]  # past the chosen block's outline
    assert np.ptp(inside, axis=1).max() < 0.02 and np.abs(np.diff(inside, axis=0)).max() < 0.15
    assert "tensor" not in page.locator(".tree").inner_text() + page.locator(".toolbar").inner_text()


# For each text or mark: a name, its colour, and the colour behind it. A canvas turns any CSS colour into sRGB.
COLOURS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const rgb = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3).map((value) => value / 255);
    };
    const behind = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : rgb(colour);
    };
    const all = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility());
    const own = (element, property) => rgb(getComputedStyle(element)[property]);
    const hasText = (element) => element.matches("input") || [...element.childNodes].some((node) => node.data?.trim());
    const outline = (block) => own(block.parentElement.querySelector(".chosen"), "stroke");
    return {
        texts: [
            ...all("body *:not(svg *)").filter(hasText).map((e) => [e.outerHTML, own(e, "color"), behind(e)]),
            ...all("text").map((e) => ["label", own(e, "fill"), own(e.previousSibling, "fill")]),
        ],
        outlines: all("rect[fill]").map((e) => ["outline", outline(e), own(e, "fill")]),
        marks: [
            ...all("rect[fill]").map((e) => ["block", own(e, "fill"), behind(e)]),
            ...all(".halo").map((e) => ["halo", own(e, "stroke"), behind(e)]),
            ...all("input").map((e) => ["field", own(e, "borderTopColor"), behind(e)]),
            ...all("i, .limit, [aria-pressed=true]").map((e) => [
                e.outerHTML, own(e, "backgroundColor"), behind(e.closest("section, .card"))]),
        ],
    };
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast(show, written, scheme):
    page = show(written.file, color_scheme=scheme)
    picture(page, QUERY).hover()
    colours = page.evaluate(COLOURS)
    limits = {"texts": 4.5, "outlines": 3, "marks": 3} if scheme == "dark" else {"texts": 4.5, "outlines": 3}
    for kind, least in limits.items():
        assert len(colours[kind]) > 20
        assert [name for name, front, back in colours[kind] if contrast(front, back) < least] == []


def test_dark_mode_reaches_the_bottom_and_its_outline_is_drawn(show, saved_run):
    page = show(saved_run.file, width=600, height=2400, color_scheme="dark")
    page.get_by_label("Search").fill(QUERY)
    assert page.locator(".llm-jax-page").bounding_box()["height"] < 2000
    image, box = pixels(page.screenshot()), picture(page, QUERY).bounding_box()
    assert image[-200:].max() < 0.2
    row, edge = image[round(box["y"] + 6)], round(box["x"] + box["width"] / 2)  # between the chosen block and the next
    darkest = min(row[edge - 2 : edge + 2], key=sum)
    assert contrast(darkest, row[edge - 8]) >= 3 and contrast(darkest, row[edge + 8]) >= 3


# As in JupyterLab: the output is set as innerHTML, in a box that contains its layout, and its scripts are made anew.
ADD_OUTPUT = """(html) => {
    const cell = document.body.appendChild(document.createElement("article"));
    cell.style = "contain: content; margin-left: 90px; width: 700px";
    cell.innerHTML = html;
    for (const old of cell.querySelectorAll("script")) {
        old.replaceWith(Object.assign(document.createElement("script"), {textContent: old.textContent}));
    }
}"""


@pytest.fixture
def notebook(show, tmp_path):
    (tmp_path / "notebook.html").write_text(
        '<!doctype html><meta charset="utf-8"><body data-jp-theme-light="false"><h1 class="leaf card">Notes</h1>'
    )
    return show(tmp_path / "notebook.html")


def test_two_outputs_of_a_notebook_leave_each_other_and_the_notebook_alone(notebook):
    def surroundings():
        return notebook.evaluate("""() => [Object.keys(window), ...[document.body, document.querySelector("h1")].map(
            (e) => ["color", "background", "font", "margin", "padding"].map((key) => getComputedStyle(e)[key]))]""")

    models = [tiny_model(tiny_config("gpt3"), mesh_of(2, 2, 2)), tiny_model(tiny_config("t5"), mesh_of(1, 4, 1))]
    reports = [llm_jax.inspect(model).to_dict() for model in models]
    first, second = notebook.locator("article").nth(0), notebook.locator("article").nth(1)
    before = surroundings()
    notebook.evaluate(ADD_OUTPUT, models[0]._repr_html_())
    device_field(first).fill("5")
    notebook.evaluate(ADD_OUTPUT, models[1]._repr_html_())
    assert surroundings() == before

    picture(second, QUERY).press("End")
    assert_shows_device(second, reports[1], 3)
    second.get_by_label("Search").fill("nothing")
    picture(first, QUERY).press("ArrowDown")  # One step, although the script has run twice.
    assert_shows_device(first, reports[0], 7)
    picture(first, QUERY).hover()
    tip, under = first.get_by_role("tooltip").bounding_box(), picture(first, QUERY).bounding_box()
    assert abs(tip["x"] - under["x"] - under["width"] / 2) < 30 and second.get_by_role("tooltip").is_hidden()
    assert pixels(first.locator("h1").screenshot())[0, -1].max() < 0.2  # The notebook's theme wins over the system's.


def test_the_page_works_inside_treescope(show, tmp_path):
    report = llm_jax.inspect("t5-base", "mesh.fsdp=4", "mesh.tensor=2")
    (tmp_path / "tree.html").write_text(treescope.render_to_html(report, compressed=False), encoding="utf-8-sig")
    frame = show(tmp_path / "tree.html").locator("iframe:visible").content_frame
    device_field(frame).fill("5")
    assert_shows_device(frame, report.to_dict(), 5)


def test_names_stay_text_and_devices_keep_their_numbers(show, tmp_path):
    name = "</script><img src=x onerror=alert(1)>\"'&amp;"
    mesh = Mesh(np.array(jax.devices())[[7, 2, 5, 4]].reshape(2, 2), (name, "__proto__"))
    array = jax.device_put(np.zeros((8, 6)), NamedSharding(mesh, PartitionSpec(("__proto__", name))))
    (tmp_path / "page.html").write_text(llm_jax.inspect({name: array, "host": np.zeros(2)}).to_html(), "utf-8")
    page = show(tmp_path / "page.html")
    page.get_by_label("Search").fill(name)
    for shard in array.addressable_shards:
        device_field(page).fill(str(shard.device.id))
        rows = shard.index[0]
        assert shown_leaves(page)[name]["held"] == f"device {shard.device.id}: [{rows.start}:{rows.stop}, :]"
    page.locator("figure svg").hover()
    assert name in page.get_by_role("tooltip").inner_text() and name in page.locator(".place").inner_text()
    assert page.locator("figcaption").inner_text() == name and page.locator("img").count() == 0
