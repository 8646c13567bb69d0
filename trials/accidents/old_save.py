"""An earlier save lies in the same folder, under names that the new one did not overwrite."""

import json
import os

from trials.scene import CannotHappen, Scene, read_weights, weight_files, write_weights

ORDER = 95


_HOUR = 3600


def happen(scene: Scene) -> str:
    present = [path.name for path in weight_files(scene.folder)]
    if not present or "last.pt" in present:
        raise CannotHappen
    forms = [["model.safetensors"], ["pytorch_model.bin"]]
    if "adapter_model.safetensors" in present:
        forms = [["adapter_model.bin"]]
    elif (scene.folder / "config.json").exists() and not any("-of-" in name for name in present):
        forms.append([f"model-0000{n}-of-00002.safetensors" for n in (1, 2)])
    files = scene.choose([form for form in forms if form[0] not in present])
    old = {n: t for path in weight_files(scene.old) for n, t in read_weights(path).items()}
    places = {name: files[number % len(files)] for number, name in enumerate(old)}
    for file in files:
        write_weights(scene.folder / file, {n: t for n, t in old.items() if places[n] == file})
    if files[1:]:
        files.append("model.safetensors.index.json")
        (scene.folder / files[-1]).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    then = (scene.folder / present[0]).stat().st_mtime - _HOUR
    for file in files:
        os.utime(scene.folder / file, (then, then))
    return ", ".join(files)
