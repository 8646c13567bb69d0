"""Settings that look harmless, each shown by the real library to change what comes out."""

import shutil

import pytest
import torch
import transformers

import ckptdiff
from fixtures.libraries import write_embedder
from fixtures.small_files import byte_tokenizer
from fixtures.writers import SEQ2SEQ, T5, TINY, tiny, tokenizer
from tests.support import edit_config, edit_json, logits, only_v5, problems, saved, true_load

pytestmark = only_v5
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]


def built(name, **settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings))


def twice(model):
    for folder in ("source", "ckpt"):
        saved(model, folder)


def differing():
    """compare and --source must name the same fields."""
    listed = {each.field for each in ckptdiff.compare("source", "ckpt").settings}
    result = ckptdiff.verify("ckpt", source="source")
    reported = (f for f in result.findings if f.rule == "source-settings-differ")
    assert {field for each in reported for field in each.evidence["fields"]} == listed
    return listed, result


def word_pieces():
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(_WORDS)})


XLNET = {"vocab_size": 100, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
ESM = {**TINY, "pad_token_id": 1, "mask_token_id": 2, "token_dropout": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("name", "settings", "changes"),
    [
        ("M2M100ForConditionalGeneration", SEQ2SEQ, {"pad_token_id": 2}),
        ("XLNetForSequenceClassification", XLNET, {"summary_type": "mean"}),
        ("EsmForMaskedLM", ESM, {"token_dropout": False}),
    ],
)
def test_a_field_that_changes_the_logits_is_an_error(name, settings, changes):
    twice(built(name, **settings))
    edit_config(**changes)
    assert not torch.equal(logits(true_load("ckpt")), logits(true_load("source")))
    listed, result = differing()
    assert listed == changes.keys() and result.source.faithful is False


@pytest.mark.parametrize(
    ("name", "settings", "counts"),
    [("M2M100ForConditionalGeneration", SEQ2SEQ, True), ("LlamaForCausalLM", TINY, False)],
)
def test_a_pad_id_set_for_training_counts_where_positions_follow_it(name, settings, counts):
    model = saved(built(name, **settings), "source")
    model.config.pad_token_id = 2
    trained = logits(saved(model))
    assert torch.allclose(logits(true_load("ckpt")), trained, atol=1e-6) != counts
    assert ("config-differs" in problems(ckptdiff.verify("ckpt", "source"))) == counts


def test_untying_counts_where_the_flag_also_scales_the_output():
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 2}
    model = built(
        "SwitchTransformersForConditionalGeneration", **T5, **sparse, num_decoder_layers=1
    )
    saved(model, "source").config.tie_word_embeddings = False
    for layer in (model.lm_head, model.encoder.embed_tokens, model.decoder.embed_tokens):
        layer.weight = torch.nn.Parameter(layer.weight.clone())
    saved(model)
    assert not torch.allclose(logits(true_load("ckpt")), logits(true_load("source")))
    assert differing()[1].source.faithful is False


def test_yarn_s_original_length_changes_short_inputs_too():
    twice(tiny(rope_parameters=YARN | {"original_max_position_embeddings": 16}))
    edit_config(rope_parameters=YARN | {"original_max_position_embeddings": 4096})
    assert not torch.equal(logits(true_load("ckpt")), logits(true_load("source")))
    assert differing()[1].source.faithful is False


def test_a_regression_head_that_a_pipeline_now_puts_through_a_sigmoid():
    twice(tiny("BertForSequenceClassification", num_labels=1, problem_type="regression"))
    edit_config(problem_type=None)
    classifiers = (
        transformers.pipeline("text-classification", each, tokenizer=word_pieces())
        for each in ("source", "ckpt")
    )
    assert len({classify("a b")[0]["score"] for classify in classifiers}) == 2
    assert differing()[0] == {"problem_type"}


@pytest.mark.parametrize(
    ("name", "listed"), [("BertModel", {"token_type_ids"}), ("LlamaModel", set())]
)
def test_lost_segment_ids_count_for_a_model_that_embeds_them(name, listed):
    twice(tiny(name))
    word_pieces().save_pretrained("source")
    roles = word_pieces().special_tokens_map
    plain = transformers.PreTrainedTokenizerFast(tokenizer_file="source/tokenizer.json", **roles)
    plain.save_pretrained("ckpt")
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained("ckpt")("a", "b")
    assert differing()[0] == listed


def test_a_generation_setting_is_not_hidden_by_another_number_of_beams():
    twice(model := tiny("BartForConditionalGeneration"))
    model.generation_config.update(num_beams=4, length_penalty=2.0, forced_bos_token_id=7)
    saved(model, "source")
    assert differing()[0] == {"num_beams", "forced_bos_token_id"}


def test_a_processor_that_lost_its_own_settings_is_compared_by_their_defaults():
    pytest.importorskip("PIL")
    vision = {**TINY, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    text = {**TINY, "model_type": "llama"}
    twice(built("LlavaForConditionalGeneration", vision_config=vision, text_config=text))
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(images, word_pieces(), patch_size=8).save_pretrained("source")
    whole = transformers.AutoProcessor.from_pretrained("source")
    for part in (whole.tokenizer, whole.image_processor):
        part.save_pretrained("ckpt")
    assert transformers.AutoProcessor.from_pretrained("ckpt").patch_size is None
    assert differing()[0] == {"patch_size"}


@pytest.mark.parametrize(("activation", "listed"), [("Identity", True), ("Sigmoid", False)])
def test_a_reranker_that_is_saved_again_loses_its_activation(activation, listed):
    encoder = pytest.importorskip("sentence_transformers").CrossEncoder
    saved(tiny("BertForSequenceClassification", num_labels=1))
    word_pieces().save_pretrained("ckpt")
    encoder("ckpt", activation_fn=getattr(torch.nn, activation)()).save_pretrained("source")
    scores = {float(encoder(each).predict([("a", "b")])[0]) for each in ("source", "ckpt")}
    assert (len(scores) == 2) == listed
    fields, result = differing()
    assert ("activation_fn" in fields) == listed
    assert result.ok != listed


def test_an_added_token_that_no_longer_takes_the_spaces_beside_it():
    twice(tiny(vocab_size=len(byte_tokenizer()) + 1))
    tokens = {"source": transformers.AddedToken("<tool>", lstrip=True), "ckpt": "<tool>"}
    for folder, token in tokens.items():
        words = byte_tokenizer()
        words.add_tokens([token])
        words.save_pretrained(folder)
    a, b = (transformers.AutoTokenizer.from_pretrained(each)("a <tool>") for each in tokens)
    assert a != b
    listed, result = differing()
    assert listed == {"encoding_beside_added_tokens"} and result.source.faithful is None


def test_a_causal_model_that_is_saved_as_a_reranker_has_its_sigmoid_either_way():
    encoder = pytest.importorskip("sentence_transformers").CrossEncoder
    words = tokenizer(added=["yes", "no"], pad_token="yes")
    saved(tiny(vocab_size=len(words)), "source")
    words.save_pretrained("source")
    encoder("source").save_pretrained("ckpt")
    assert "activation_fn" not in differing()[0]


@pytest.mark.parametrize("is_uncased", [False, True])
def test_a_sentence_model_s_lower_casing_counts_unless_the_tokenizer_does_it(is_uncased):
    pytest.importorskip("sentence_transformers")
    write_embedder("base", "ckpt")
    edit_json("ckpt/tokenizer_config.json", do_lower_case=is_uncased)
    shutil.copytree("ckpt", "source")
    edit_json("source/sentence_bert_config.json", do_lower_case=True)
    assert differing()[0] == (set() if is_uncased else {"do_lower_case"})
