"""Real model files: the same predictions as their own library, and at what share of its speed."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pixelaudit as pa
from pixelaudit.core.resize import frame


def onnx(source, options):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(source, settings)
    [declared] = session.get_inputs()
    size = declared.shape[0] if isinstance(declared.shape[0], int) else 256

    def run(batch):
        parts = (batch[start : start + size] for start in range(0, len(batch), size))
        return np.concatenate([session.run(None, {declared.name: part})[0] for part in parts])

    return lambda images: normalised(images, options).transpose(0, 3, 1, 2).copy(), run


def keras(source, options):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    net = keras.saving.load_model(source, compile=False)
    return lambda images: normalised(images, options), torch.no_grad()(net.predict_on_batch)


def keras2(source, options):
    import tf_keras

    net = tf_keras.models.load_model(source, compile=False)
    return lambda images: normalised(images, options), net.predict_on_batch


def tflite(source, options):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(source)
    interpreter.allocate_tensors()
    [declared], [output] = interpreter.get_input_details(), interpreter.get_output_details()

    def one(image):
        interpreter.set_tensor(declared["index"], image.reshape(declared["shape"]))
        interpreter.invoke()
        return interpreter.get_tensor(output["index"])[0]

    return lambda images: normalised(images, options), lambda batch: np.stack(list(map(one, batch)))


def hf(source, options):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = source.removeprefix("hf:")
    processor = AutoImageProcessor.from_pretrained(name)
    net = AutoModelForImageClassification.from_pretrained(name)
    run = torch.no_grad()(lambda batch: net(batch).logits.numpy())
    return lambda images: processor(images, return_tensors="pt")["pixel_values"], run


def exported(source, options):
    net = torch.export.load(source).module()
    run = torch.no_grad()(lambda batch: net(batch).numpy())
    return lambda images: torch.from_numpy(
        normalised(images, options).transpose(0, 3, 1, 2).copy()
    ), run


def served(source, options):
    import httpx
    import orjson

    client = httpx.Client(trust_env=False)

    def prepare(images):
        values = normalised(images, options).transpose(0, 3, 1, 2)
        tensor = {
            "name": "image",
            "shape": values.shape,
            "datatype": "FP32",
            "data": values.ravel(),
        }
        return orjson.dumps({"inputs": [tensor]}, option=orjson.OPT_SERIALIZE_NUMPY)

    def run(body):
        headers = {"Content-Type": "application/json"}
        [output] = client.post(f"{source}/infer", content=body, headers=headers).json()["outputs"]
        return np.reshape(output["data"], output["shape"])

    return prepare, run


def grpc(source, options):
    from tritonclient import grpc

    address, _, name = source.removeprefix("grpc://").partition("/v2/models/")
    client = grpc.InferenceServerClient(address)

    def prepare(images):
        values = normalised(images, options).transpose(0, 3, 1, 2)
        return [grpc.InferInput("image", values.shape, "FP32").set_data_from_numpy(values)]

    return prepare, lambda inputs: client.infer(name, inputs).as_numpy("scores")


def normalised(images, options):
    values = np.array(images) / 255 * options.get("scale", 1)
    return np.float32((values - options.get("mean", 0)) / options.get("std", 1))


def rate(run, batch, count, in_flight, seconds=3):
    def repeat(_):
        done = 0
        while time.perf_counter() - started < seconds:
            run(batch)
            done += count
        return done

    run(batch)
    started = time.perf_counter()
    with ThreadPoolExecutor(in_flight) as pool:
        return sum(pool.map(repeat, range(in_flight))) / (time.perf_counter() - started)


if __name__ == "__main__":
    known = onnx, keras, keras2, tflite, hf, exported, served, grpc
    libraries = {library.__name__: library for library in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("source")
    parser.add_argument("data", type=Path, help="an .npz, or a folder of JPEG files")
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--batch", type=int, default=64, help="of the library's ready batches")
    parser.add_argument("--in-flight", type=int, default=1, help="the library's calls at once")
    parser.add_argument("--queries", type=int, default=4000, help="for each of four images")
    parser.add_argument("--attack", default="de:stop=never", help="that spends all its queries")
    for option in ("--mean", "--std"):
        parser.add_argument(option, type=float, nargs=3)
    parser.add_argument("--scale", type=float)
    arguments = parser.parse_args()
    options = {k: v for k in ("mean", "std", "scale") if (v := getattr(arguments, k))}
    if arguments.data.is_dir():
        files = islice(sorted(arguments.data.glob("*.JPEG")), arguments.images)
        images = [np.array(Image.open(file).convert("RGB")) for file in files]
    else:
        images = list(np.load(arguments.data)["images"][: arguments.images])

    prepare, run = libraries[arguments.library](arguments.source, options)
    model = pa.load_model(arguments.source, trust=True, **options)
    parts = [images[at : at + arguments.batch] for at in range(0, len(images), arguments.batch)]
    theirs = np.concatenate([run(prepare(part)) for part in parts])
    ours = np.concatenate(
        [model.raw(np.stack([frame(i, model.framing) for i in p])) for p in parts]
    )
    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    error = abs(ours - theirs).max()
    print(f"{arguments.source}: {same} of {len(images)} the same, within {error:.0e}")

    four = np.stack([frame(image, model.framing) for image in images[:4]])
    ready = prepare(parts[0])
    before = rate(run, ready, len(parts[0]), arguments.in_flight)
    start_up, whole = (
        pa.audit(model, four, attacks=f"{arguments.attack},queries={queries}", progress=False).info
        for queries in (1, arguments.queries)
    )
    plain = (before + rate(run, ready, len(parts[0]), arguments.in_flight)) / 2
    speed = 4 * arguments.queries / whole.seconds
    steady = 4 * arguments.queries / (whole.seconds - start_up.seconds)
    print(
        f"  {speed:,.1f} queries/s against {plain:,.1f}: {speed / plain:.2f}x;"
        f" {steady / plain:.2f}x after {start_up.seconds:.1f} s of start-up ({whole.evaluator})"
    )
