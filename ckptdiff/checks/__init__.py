"""One cause a file: how to detect it, how to explain it, how to fix it.

Checks run in the order below. Each sees the checkpoint as the earlier fixes leave it, so one cause
gives one finding.
"""

from __future__ import annotations

import sys

from ckptdiff.checks.adapters import (
    adapter_base,
    adapter_beside_weights,
    adapter_contents,
    adapter_copies,
    adapter_incomplete,
    adapter_names,
    adapter_saved_as_model,
    adapter_scale,
    dead_adapter,
)
from ckptdiff.checks.behaviour import against_model, own_output
from ckptdiff.checks.exports import (
    fused_scales,
    merged_adapter,
    packed_values,
    quantization_scheme,
    scale_values,
    source_behaviour,
    source_settings,
    source_weights,
)
from ckptdiff.checks.files import (
    absent_files,
    checksums,
    competing_weights,
    consolidated_copy,
    damaged_files,
    foreign_format,
    format_metadata,
    misnamed_weights,
    pickled_calls,
    shard_index,
    stored_token,
    unknown_parts,
    unread_tensors,
    unsaved_layers,
    wrong_container,
)
from ckptdiff.checks.gguf import contents as gguf_contents
from ckptdiff.checks.gguf import modelfile, own_load, own_run
from ckptdiff.checks.gguf import tokenizer as gguf_tokenizer
from ckptdiff.checks.libraries import diffusion_lora, other_copies, pipeline_parts, sentence_modules
from ckptdiff.checks.names import (
    duplicate_keys,
    leftover_misfits,
    model_class,
    numbering_gap,
    old_buffers,
    refactored_module,
    renamed_keys,
    section_as_config,
    tied_weights,
    wrapped_layers,
    wrapper_prefix,
)
from ckptdiff.checks.ranks import (
    replicas,
    ungathered_pattern,
    ungathered_save,
    weights_beside_partitions,
)
from ckptdiff.checks.settings import (
    cache_off,
    chat_template,
    config_differs,
    end_token,
    foreign_tokenizer,
    label_maps,
    lost_files,
    older_versions,
    processor_files,
    processor_fit,
    refused_settings,
    requested_changes,
    run_files,
    saved_truncation,
    start_and_end,
    token_rows,
    tokenizer_files,
    tokenizer_loading,
    unbuildable_model,
)
from ckptdiff.checks.shapes import (
    config_mismatch,
    embedding_size,
    integer_weights,
    misgathered,
    quantization,
    short_position_table,
    sinusoidal_tables,
)
from ckptdiff.checks.training import (
    best_checkpoint,
    optimizer_shapes,
    optimizer_values,
    resume_files,
    step_counters,
    strict_resume,
)
from ckptdiff.checks.values import (
    constant_weights,
    dtype_overflow,
    negative_variance,
    non_finite,
    not_by_training,
    position_ids,
    same_as_base,
    untrained_tokens,
    zeroed_blocks,
)
from ckptdiff.diagnosis import Check, Rule, damage, rules_in, shared_rules
from ckptdiff.diagnosis.needs import KNOWN_FORMAT, needs


def _of_known_formats(*checks: Check) -> tuple[Check, ...]:
    return tuple(map(needs(KNOWN_FORMAT), checks))


FILES: tuple[Check, ...] = (
    competing_weights.check,
    adapter_copies.check,
    pickled_calls.check,
    unread_tensors.check,  # before any check reads a value
    damaged_files.check,
    absent_files.check,
    unknown_parts.check,
    unsaved_layers.check,
    foreign_format.check,
    gguf_contents.check,
    gguf_tokenizer.check,
    own_load.check,
    tokenizer_files.check,
    shard_index.check,
    wrong_container.check,
    format_metadata.check,
    misnamed_weights.check,
    adapter_beside_weights.check,
    ungathered_save.check,
    weights_beside_partitions.check,
    consolidated_copy.check,
    requested_changes.check,
    adapter_scale.check,
    adapter_names.check,
    diffusion_lora.check,
    adapter_contents.check,
    adapter_saved_as_model.check,
    position_ids.check,  # repair checks the other values as it copies, too late for a fix
    older_versions.check_config,
)
# These check the tensors against a model.
FIT = _of_known_formats(
    unbuildable_model.check,
    unbuildable_model.check_depth,
    adapter_base.check,
    adapter_incomplete.check,
    section_as_config.check,
    wrapper_prefix.check,
    model_class.check_name,
    model_class.check,
    model_class.check_head,
    wrapped_layers.check,
    refactored_module.check,
    numbering_gap.check,
    renamed_keys.check,
    refactored_module.check_partly,
    duplicate_keys.check,
    quantization.check,
    quantization_scheme.check,
    sinusoidal_tables.check,
    old_buffers.check,
    misgathered.check_tied,
    embedding_size.check,
    short_position_table.check,
    config_mismatch.check,
    misgathered.check,
    tied_weights.check,
    ungathered_pattern.check,
    leftover_misfits.check,
    integer_weights.check,
)
SIDE_FILES: tuple[Check, ...] = (
    older_versions.check,
    config_differs.check,
    source_settings.check_against,
    label_maps.check,
    refused_settings.check,
    lost_files.check,
    tokenizer_loading.check,
    foreign_tokenizer.check,
    token_rows.check,
    start_and_end.check,
    saved_truncation.check,
    chat_template.check,
    end_token.check,
    cache_off.check,
    processor_files.check,
    run_files.check,
    processor_fit.check,
    sentence_modules.check,
    pipeline_parts.check,
    resume_files.check,
    strict_resume.check,
    optimizer_shapes.check,
    best_checkpoint.check,
    stored_token.check,
)
SOURCE = (
    *_of_known_formats(source_weights.check_kinship, merged_adapter.check, source_weights.check),
    source_settings.check,
)
VALUES: tuple[Check, ...] = (
    checksums.check,
    replicas.check,
    non_finite.check,
    zeroed_blocks.check,
    scale_values.check,
    packed_values.check,
    fused_scales.check,
    constant_weights.check,
    negative_variance.check,
    dtype_overflow.check,
    dead_adapter.check,
    untrained_tokens.check,
    same_as_base.check,
    not_by_training.check,
    step_counters.check,
    optimizer_values.check,
    non_finite.check_other_parts,
    other_copies.check,
    pickled_calls.check_embedded,  # by now every tensor's own pickle has been read
)
BEHAVIOUR = _of_known_formats(own_output.check_mode, own_output.check, against_model.check)
SOURCE_BEHAVIOUR = _of_known_formats(own_run.check, source_behaviour.check)
# After the source, as it needs to know whether the adapter is merged in.
SERVING = (modelfile.check,)
CHECKS = (*FILES, *FIT, *SIDE_FILES, *SOURCE, *VALUES, *BEHAVIOUR, *SOURCE_BEHAVIOUR, *SERVING)


def rules_of(check: Check) -> list[Rule]:
    return rules_in(sys.modules[check.__module__])


def all_rules() -> dict[str, Rule]:
    found = [*rules_in(damage), *(rule for check in CHECKS for rule in rules_of(check))]
    return {rule.name: rule for rule in (*found, *rules_in(shared_rules))}


def source_rules() -> set[str]:
    return {rule.name for check in (*SOURCE, *SOURCE_BEHAVIOUR) for rule in rules_of(check)}
