"""MaxText's YAML and its key=value arguments."""

from meshplan.launch_files.config_format import ConfigFormat
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.trainers.maxtext import keys
from meshplan.trainers.maxtext.read import read
from meshplan.trainers.maxtext.remat import kept_tensors, read_remat, remat_settings
from meshplan.trainers.maxtext.sources import recognises
from meshplan.trainers.maxtext.switches import read_switches, switch_settings
from meshplan.trainers.maxtext.write import layout_settings
from meshplan.trainers.presets import with_recipe


def settings_for(job: Job, options: Options) -> Settings:
    """Several settings can be priced alike, so one that already gives the job's value is left alone."""
    job = with_recipe(job)
    model, recipe, settings = job.model, job.recipe, layout_settings(job)
    recompute, modules, offloads = read_remat(options, model, [])
    now = kept_tensors(model, recompute, modules.get("recompute_modules")), offloads
    kept = kept_tensors(model, job.layout.recompute, recipe.recompute_modules)
    if now != (kept, "activations" in (recipe.offload or ())):
        settings |= remat_settings(job)
    for key, group in switch_settings(job).items():
        if key != "loss" or read_switches(options, model, piped=False)["loss"] != recipe.loss:
            settings |= group
    return settings


FORMATS = (
    ConfigFormat(
        "MaxText",
        "maxtext",
        recognises,
        read,
        settings_for,
        harmless=keys.HARMLESS,
        speed_only=keys.SPEED_ONLY,
        saves_memory=keys.SAVES_MEMORY,
        costs_memory=keys.COSTS_MEMORY,
        priority=30,
    ),
)
