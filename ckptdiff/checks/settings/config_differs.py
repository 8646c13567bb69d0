from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.comparison.settings import differences_in, of_configs
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.names import listing
from ckptdiff.core.settings import is_harmless
from ckptdiff.diagnosis import Case, Effects, undecided
from ckptdiff.diagnosis.config_fix import as_flags, shown
from ckptdiff.diagnosis.corroboration import other_configs
from ckptdiff.diagnosis.needs import A_CONFIG, needs
from ckptdiff.diagnosis.shared_rules import CONFIG_DIFFERS
from ckptdiff.model import Model


@needs(A_CONFIG)
def check(case: Case) -> Effects:
    doubted = case.draft.config_in_doubt
    if not (case.reference or doubted) or case.foreign_config or case.mismatched:
        return
    others = list(other_configs(case))
    if not others or not (doubted or case.reference_fields):
        return
    name, config = others[0 if doubted else -1]
    settled = flat_fields(case.options.config_edits)
    found = of_configs(Model(name, case.options.environment, config), case.model)
    apart = [each for each in differences_in(found) if each.field not in settled]
    differing = {e.field: e.a for e in apart if _changes_the_outputs(case, e.field)}
    ours = {each.field: each.b for each in apart}
    # Shapes speak for themselves, and are the business of other rules.
    if differing and not _same_shapes(case, differing):
        differing = {f: v for f, v in differing.items() if _same_shapes(case, {f: v})}
    if not differing:
        return
    facts = listing([f"{f} is {shown(ours[f])}, not {shown(v)}" for f, v in differing.items()], 6)
    kept = as_flags({field: ours[field] for field in differing})
    message = (
        f"Unlike in {name}, {facts}. The model loads with either value and computes something "
        "different, and the weights cannot show which is right."
    )
    if doubted:
        message += " As the config also contradicts the weights, it may be another model's."
    if shifts_positions := "pad_token_id" in map(leaf, differing):
        message += (
            " This model counts positions from the pad id that it was built with. If the script "
            "or Trainer changed the id after loading, training used the old one."
        )
    yield CONFIG_DIFFERS.found(
        message,
        undecided(
            {
                f"it was trained as in {name}": f"repair with {as_flags(differing)}",
                "the change was meant": f"repair with {kept}"
                if doubted
                else "nothing needs to be done",
            }
        ),
        severity="error" if doubted else "warning",
        blocks_repair=doubted,
        edits=differing,
        shifts_positions=shifts_positions,
    )


def _changes_the_outputs(case: Case, field: str) -> bool:
    """A script that sets the pad id trains with the positions of the old one, and saves the new."""
    if leaf(field) == "pad_token_id" and case.has_transformers_model:
        return case.view.model.pad_affects_positions()
    return not is_harmless(field, "fine-tuning")


def _same_shapes(case: Case, edits: dict[str, object]) -> bool:
    try:
        return case.view.model.with_edits(edits).blueprint.shapes == case.blueprint.shapes
    except Unavailable:
        return False
