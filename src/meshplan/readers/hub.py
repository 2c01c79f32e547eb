"""A model's config.json from the Hugging Face Hub. Nothing else is fetched, and nothing is run."""

from pathlib import Path

from meshplan.catalog.models import preset_of_hub_id
from meshplan.errors import InputError


def download_config(hub_id: str) -> Path:
    """The cached file, which also serves when the Hub cannot be reached."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except errors.GatedRepoError:
        problem = (
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    except errors.RepositoryNotFoundError:
        problem = (
            f"{hub_id} is neither a file here nor a public model on Hugging Face. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    except errors.HFValidationError:
        problem = f"{hub_id} is neither a file here nor a valid Hugging Face id. Check the spelling."
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        problem = _unreachable(hub_id, error.__cause__)
    except errors.EntryNotFoundError:
        problem = f"{hub_id} has no config.json. Name the repository that holds the original weights."
    except Exception as error:  # the Hub's HTTP client, and so its errors, differ between its releases
        problem = _unreachable(hub_id, error)
    preset = preset_of_hub_id(hub_id)
    raise InputError(
        problem + (f" The preset {preset} is this model, and needs no download." if preset else "")
    )


def _unreachable(hub_id: str, cause: BaseException | None) -> str:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status:
        return (
            f"{hub_id} is not a file here, and Hugging Face answered HTTP {status} for its config.json. "
            "Check the id and HF_TOKEN, or download the file and give its path."
        )
    if isinstance(cause, PermissionError):
        return (
            f"Cannot store the config.json of {hub_id}: {cause.strerror}. Set HF_HOME to a writable folder."
        )
    return (
        f"{hub_id} is not a file here, and Hugging Face cannot be reached: you seem to be offline. "
        "Check the connection and HF_HUB_OFFLINE, or give the path of a config.json."
    )
