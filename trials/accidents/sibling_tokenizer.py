"""The tokenizer is the base model's, or that of a relative with more tokens or fewer."""

from fixtures.writers import tokenizer
from trials.scene import Scene

ORDER = 50


def happen(scene: Scene) -> str:
    size = len(scene.read_json("tokenizer.json")["model"]["vocab"])
    size, added = scene.choose([(size, 0), (size - 10, 0), (size, 3), (size + 40, 0)])
    sibling = tokenizer(size, [f"<tool{n}>" for n in range(added)], pad_token="<unk>")
    sibling.save_pretrained(scene.folder)
    return f"{size} words and {added} added tokens"
