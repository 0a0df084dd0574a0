import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from course import fingerprints, script
from course.batches import Order
from course.errors import UserError
from course.ranks import Team
from course.vision import coco, fashion, files, image_folders, masks, records, scenes
from tests.helpers.tutorials import samples


def everything(examples):
    return [part.numpy() for part in next(iter(examples.once(1000, Team())))]


def test_folders_as_people_keep_them(tmp_path):
    samples.image_folders(tmp_path / "Train")
    samples.save(Image.new("CMYK", (9, 9), (0, 255, 255, 0)), tmp_path / "val/red/a b.JPEG")
    samples.save(Image.new("RGBA", (1, 9), "red"), tmp_path / "val/red/deep/é.jpg", format="png")
    for junk in ("val/red/._a.jpg", "val/red/Thumbs.db", "Train/.ipynb_checkpoints/1.png"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_text("no image")
    train, validation, classes = image_folders.read(tmp_path, 8)
    x, y = everything(validation)
    assert (classes, train.size, y.tolist()) == (["blue", "red"], 12, [1, 1])
    np.testing.assert_allclose(x.mean((0, 1, 2)), [1, 0, 0], atol=0.02)
    x, y = next(iter(train.shuffled(Order(12))))
    np.testing.assert_allclose(x[:, 0, 0, 0], y, atol=1e-5)


def test_splits_by_other_names_and_a_class_named_train(tmp_path):
    samples.image_folders(tmp_path / "seg_Training")
    (samples.image_folders(tmp_path / "Testing", each=2) / "red").rename(tmp_path / "Testing/train")
    assert image_folders.read(tmp_path / "Testing", 8)[2] == ["blue", "train"]
    shutil.rmtree(tmp_path / "Testing/train")
    train, validation, classes = image_folders.read(tmp_path, 8)
    assert (train.size, validation.size, classes) == (12, 2, ["blue", "red"])


def test_folders_whose_names_look_alike_are_one_class(tmp_path):
    for name in ("train/n\xe9gatif", "train/ne\u0301gatif ", "train/ok", "val/ne\u0301gatif"):
        samples.save(Image.new("RGB", (9, 9)), tmp_path / name / "0.png")
    train, validation, classes = image_folders.read(tmp_path, 8)
    assert classes == ["n\xe9gatif", "ok"]
    assert everything(train)[1].tolist() == [0, 0, 1] and everything(validation)[1].tolist() == [0]


def test_without_a_validation_folder_a_tenth_is_held_out(tmp_path):
    train, validation, _ = image_folders.read(samples.image_folders(tmp_path, each=10), 8)
    assert (train.size, validation.size) == (18, 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "val/red/0.png").write_bytes(b""), "0.png cannot be read"),
        (lambda root: Image.new("I;16", (9, 9)).save(root / "val/red/0.png"), "than 8 bits"),
        (lambda root: (root / "val/red").rename(root / "val/Red"), "the class 'Red'"),
        (lambda root: (root / "train/green").mkdir(), "green has no file"),
        (lambda root: shutil.rmtree(root / "train/red"), "needs 2 or more"),
        (lambda root: [shutil.rmtree(p) for p in (root / "val").iterdir()], "has no folders"),
    ],
)
def test_bad_folders_get_one_line(tmp_path, spoil, message):
    for split in ("train", "val"):
        samples.image_folders(tmp_path / split, each=1)
    spoil(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        script.run(lambda: everything(image_folders.read(tmp_path, 8)[1]))


def test_records_number_their_classes_from_zero(tmp_path):
    _, validation, classes = records.read(samples.image_records(tmp_path), 8, Team())
    x, y = everything(validation)
    assert classes == ["1", "2"] and y.tolist() == [0, 1, 0, 1, 0] == x[:, 0, 0, 0].round().tolist()


def other_features(path):
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(tf.train.Example().SerializeToString())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "is truncated"),
        (lambda path: records.write(path, [(b"raw pixels", 1)]), "record 1, .* no JPEG or PNG"),
        (other_features, "record 1, needs the bytes `image/encoded`"),
        (lambda path: path.unlink(), "no validation records"),
        (lambda path: records.write(path, [(samples.encoded("red"), 3)]), "the class '3'"),
    ],
)
def test_bad_records_are_named(tmp_path, spoil, message):
    spoil(samples.image_records(tmp_path) / "validation-00000-of-00001")
    with pytest.raises(UserError, match=message):
        records.read(tmp_path, 8, Team())


@pytest.mark.parametrize("kind", ["jpeg", "png"])
@pytest.mark.parametrize("keeps_end", [False, True])
def test_a_damaged_image_in_a_record_is_named(tmp_path, kind, keeps_end):
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype="uint8")
    whole = samples.save(Image.fromarray(noise), tmp_path / f"a.{kind}").read_bytes()
    damaged = whole[:300] + whole[-12:] if keeps_end else whole[: len(whole) // 2]
    path = samples.image_records(tmp_path) / "train-00002-of-00003"
    records.write(path, [*[(whole, 1)] * 300, (damaged, 2), (whole, 2)])
    with pytest.raises(
        UserError, match="train-00002-of-00003, record 301, has an image that is trunc"
    ):
        records.read(tmp_path, 8, Team())


def test_records_that_are_sorted_by_class_are_refused(tmp_path):
    red = samples.encoded("red")
    records.write(tmp_path / "pets-train.tfrecord", [(red, n // 4500) for n in range(9000)])
    records.write(tmp_path / "pets-test.tfrecord", [(red, 0)])
    with pytest.raises(UserError, match="sorted by class"):
        records.read(tmp_path, 8, Team())


def read_masks(root, value_255=None):
    pairs = masks.pairs(root / "images", root / "masks")
    train, _, classes = masks.read(pairs, pairs, 32, Team(), value_255)
    return everything(train)[1], classes


def test_black_and_white_masks_have_two_classes(tmp_path):
    y, classes = read_masks(samples.squares(tmp_path, 1))
    assert classes == [0, 255] and y[0, 8:24, :16].all() and y.sum() == 16 * 16


def test_a_palette_gives_class_numbers_and_255_needs_a_meaning(tmp_path):
    mask = Image.fromarray(np.repeat(np.uint8([0, 3, 9, 255]), 512).reshape(32, 64))
    mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    mask.save(samples.squares(tmp_path, 1) / "masks/0.png")
    y, classes = read_masks(tmp_path, "ignored")
    assert classes == [0, 3, 9] and y[0, ::8, 0].tolist() == [0, 1, 2, 255]
    assert read_masks(tmp_path, "class")[0][0, ::8, 0].tolist() == [0, 1, 2, 3]
    with pytest.raises(UserError, match="say what 255 is"):
        read_masks(tmp_path)


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", Image.new("RGB", (64, 32), "red"), "has colours"),
        ("0.png", Image.new("L", (32, 64)), "is 64 x 32 when upright"),
        ("0.png", Image.new("L", (64, 32)), "needs 2 or more"),
        ("0_mask.png", Image.new("L", (64, 32)), "has 0 images named like"),
    ],
)
def test_bad_masks_are_named(tmp_path, name, mask, message):
    mask.save(samples.squares(tmp_path, 1) / "masks" / name)
    with pytest.raises(UserError, match=message):
        read_masks(tmp_path)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_a_photo_is_turned_upright(tmp_path, name):
    (exif := Image.Exif())[0x112] = 6
    path = samples.save(Image.new("RGB", (8, 4)), tmp_path / name, exif=exif)
    files.check_size(path, (4, 8), "")
    assert files.read_rgb(path).shape == (8, 4, 3)


def test_damaged_exif_is_passed_over(tmp_path):
    settings = {"exif": b"Exif\0\0garbagegarbage", "dpi": (72, 72)}
    path = samples.save(Image.new("RGB", (8, 4)), tmp_path / "a.jpg", **settings)
    assert files.read_rgb(path).shape == (4, 8, 3)


def read_boxes(root, split=0, **changes):
    content = json.loads((path := samples.squares(root, 2) / "boxes.json").read_text())
    content["annotations"][1].update(changes)
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    pictures = coco.pictures(root / "images", path)
    return everything(coco.read(pictures, pictures, 32)[split])[1]


def test_coco_boxes(tmp_path):
    expected = [[[0.25, 0, 0.75, 0.5, 1]], [[0.25, 1 / 32, 0.75, 17 / 32, 1]]]
    assert read_boxes(tmp_path, image_id="1").tolist() == expected
    assert read_boxes(tmp_path, iscrowd=1).tolist() == [expected[0], [[0] * 5]]
    assert read_boxes(tmp_path, split=1, iscrowd=1)[:, 0, 4].tolist() == [1, -1]


@pytest.mark.parametrize("names", [("cat", "cat "), ("f\xe9lin", "fe\u0301lin"), ("a b", "a\xa0b")])
def test_categories_whose_names_look_alike_are_one_class(tmp_path, names):
    content = json.loads((path := samples.squares(tmp_path, 2) / "boxes.json").read_text())
    content["categories"] = [{"id": 7 + index, "name": name} for index, name in enumerate(names)]
    content["annotations"][1]["category_id"] = 8
    path.write_text(json.dumps(content))
    pictures = coco.pictures(tmp_path / "images", path)
    train, _, classes = coco.read(pictures, pictures[1:], 32)
    assert classes == [names[0]] and everything(train)[1][:, 0, 4].tolist() == [1, 1]


def test_a_category_without_a_name_is_refused(tmp_path):
    path = samples.squares(tmp_path, 1) / "boxes.json"
    path.write_text(path.read_text().replace("square", " "))
    with pytest.raises(UserError, match="no name for the category 7"):
        coco.pictures(tmp_path / "images", path)


def test_a_file_is_found_however_its_accent_is_stored(tmp_path):
    path = samples.squares(tmp_path, 1) / "boxes.json"
    path.write_text(path.read_text().replace("0.jpg", "\\u00e9.jpg"))
    image = (tmp_path / "images/0.jpg").rename(tmp_path / "images/e\u0301.jpg")
    mask = (tmp_path / "masks/0.png").rename(tmp_path / "masks/\xe9.png")
    assert coco.pictures(tmp_path / "images", path)[0].path == image
    assert masks.pairs(tmp_path / "images", tmp_path / "masks") == [(image, mask)]


@pytest.mark.parametrize("changed", ["images/0.jpg", "masks/0.png", "boxes.json", "train-00000-*"])
def test_each_reader_s_fingerprint_covers_its_files(tmp_path, changed):
    def fingerprint():
        pairs = masks.pairs(tmp_path / "images", tmp_path / "masks")
        pictures = coco.pictures(tmp_path / "images", tmp_path / "boxes.json")
        found = {
            "masks": masks.read(pairs, pairs, 32, Team()),
            "boxes": coco.read(pictures, pictures, 32),
            "records": records.read(tmp_path, 8, Team()),
        }
        return {(name, fingerprints.of_data(x[0].contents, Team())) for name, x in found.items()}

    samples.image_records(samples.squares(tmp_path, 2), train=(2,), validation=(1,))
    before, (path,) = fingerprint(), tmp_path.glob(changed)
    if path.suffix == ".json":
        path.write_text(path.read_text().replace("[0, 8, 32", "[1, 8, 32"))
    elif path.suffix:
        shutil.copy(path.with_stem("1"), path)
    else:
        records.write(path, [(samples.encoded("green"), label) for label in (1, 2)])
    expected = {".jpg": {"masks", "boxes"}, ".png": {"masks"}, ".json": {"boxes"}, "": {"records"}}
    assert {name for name, _ in fingerprint() - before} == expected[path.suffix]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox": [40, 8, 60, 24]}, "outside its image"),
        ({"bbox": [1, 2, 3]}, r"at annotations\.1\.bbox"),
        ({"category_id": 8}, "not listed"),
    ],
)
def test_bad_boxes_are_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        read_boxes(tmp_path, **changes)


def test_a_scene_s_boxes_enclose_its_mask_exactly():
    made = scenes.compose(np.ones((2, 28, 28), "float32"), np.array([0, 4]), 20, seed=0)
    for mask, objects in zip(made.masks, made.objects, strict=True):
        drawn = np.zeros_like(mask)
        for top, left, bottom, right, label in np.rint(objects * [48, 48, 48, 48, 1]).astype(int):
            drawn[top:bottom, left:right] = label
        assert mask.any() and (drawn == mask).all()


def test_fashion_mnist_s_files_are_read_unpacked_too_and_named_if_damaged(tmp_path, monkeypatch):
    for part in ("train", "t10k"):
        for name, shape in (("images-idx3", (2, 1, 1)), ("labels-idx1", (2,))):
            header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
            (path := tmp_path / f"{part}-{name}-ubyte").write_bytes(header + bytes([0, 255]))
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    data = fashion.load.__wrapped__()
    assert data.x_train.tolist() == [[[0]], [[1]]] and data.y_test.tolist() == [0, 255]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="t10k-labels-idx1-ubyte is damaged"):
        fashion.load.__wrapped__()
