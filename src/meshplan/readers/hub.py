"""A model's config.json from the Hugging Face Hub. Nothing else is fetched, and nothing is run."""

from contextlib import suppress
from pathlib import Path

from meshplan.errors import InputError

_FILE = "config.json"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def download_config(hub_id: str) -> Path:
    """The cached file, which also serves when the Hub does not."""
    import huggingface_hub as hub

    try:
        # This fails at once when offline, where the download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, _FILE))
        return Path(hub.hf_hub_download(hub_id, _FILE))
    except Exception as error:  # the Hub's HTTP client, and so its errors, differ between its releases
        problem = _explain(hub_id, error)
    with suppress(ValueError, OSError):
        if isinstance(cached := hub.try_to_load_from_cache(hub_id, _FILE), str):
            return Path(cached)
    raise InputError(f"{problem} `meshplan model` lists the presets, which need no download.")


def _explain(hub_id: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, then {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{hub_id} is neither a file here nor a public model on Hugging Face. "
            f"Check the spelling; for a private model, {_LOG_IN}."
        )
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return f"{hub_id} has no {_FILE}. Name the repository that holds the original weights."
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return (
            f"{hub_id} is not a file here, and Hugging Face answered HTTP {status} for its {_FILE}. "
            "Check the id and HF_TOKEN, or download the file and give its path."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot store the {_FILE} of {hub_id}: {error.strerror}. Set HF_HOME to a writable folder."
    return (
        f"{hub_id} is not a file here, and Hugging Face cannot be reached: you seem to be offline. "
        f"Check the connection and HF_HUB_OFFLINE, or give the path of a {_FILE}."
    )
