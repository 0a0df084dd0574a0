"""Tiny data sets, in the forms in which users bring them."""

import io
import json

import numpy as np
from PIL import Image

from course.vision import records

COLOURS = {"blue": (0, 0, 255), "red": (255, 0, 0)}


def save(image, path, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **keywords)
    return path


def encoded(colour):
    Image.new("RGB", (12, 10), colour).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def image_folders(root, each=6):
    for name, colour in COLOURS.items():
        for index in range(each):
            save(Image.new("RGB", (40 + index, 36), colour), root / name / f"{index}.png")
    return root


def image_records(root, train=(7, 0, 10), validation=(5,)):
    """Files of these lengths. Labels are 1 and 2, for blue and red. Green numbers the record."""
    root.mkdir(exist_ok=True)
    for split, lengths in (("train", train), ("validation", validation)):
        numbers = iter(range(sum(lengths)))
        for index, length in enumerate(lengths):
            chosen = [next(numbers) for _ in range(length)]
            examples = [(encoded((255 * (n % 2), n, 255 * (1 - n % 2))), 1 + n % 2) for n in chosen]
            records.write(root / f"{split}-{index:05}-of-{len(lengths):05}", examples)
    return root


def squares(root, count=12):
    """Pictures of 64 x 32 with a white rectangle, each with a mask and a COCO box."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "square"}]}
    for index in range(count):
        mask = np.zeros((32, 64), "uint8")
        mask[8:24, 2 * index : 2 * index + 32] = 255
        save(Image.fromarray(mask), root / "masks" / f"{index}.png")
        save(Image.fromarray(mask), root / "images" / f"{index}.jpg")
        coco["images"].append({"id": index, "file_name": f"{index}.jpg", "width": 64, "height": 32})
        box = [2 * index, 8, 32, 16]
        coco["annotations"].append({"image_id": index, "category_id": 7, "bbox": box})
    (root / "boxes.json").write_text(json.dumps(coco))
    return root


def squad(path, passage, *questions):
    """Each question is its text, its answer or None, and where that starts."""
    entries = [
        {"question": text, "answers": [{"text": answer, "answer_start": start}] if answer else []}
        for text, answer, start in questions
    ]
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": entries}]}]}))
    return path


def result(folder):
    return json.loads((folder / "result.json").read_bytes())
