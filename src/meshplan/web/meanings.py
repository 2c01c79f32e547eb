"""What each field of the page means, by its key. The page shows this when the pointer rests on a field."""

from meshplan.charts.key import DEGREES, SETTINGS
from meshplan.spec.recipe import Recipe

_SHARED = {
    "chips": "How many GPUs or TPU chips train together.",
    "seq_len": "Tokens in one sequence.",
    "batch": "Sequences in one step, over all the chips.",
    "precision": "The number format of the matmuls. The default is bf16 where the chip has it.",
    "price": "What one chip costs for one hour. If it is blank, a price is assumed.",
    "chips_per_node": "Chips that share the fast links, such as NVLink. Blank takes the catalogue's figure.",
    "slices": "How many TPU slices the chips are divided into.",
    "scale_out_gbit_per_chip": "Bandwidth between nodes, for each chip. Blank takes the catalogue's figure.",
    "hbm_gib": "Each chip's memory. Blank takes the catalogue's figure.",
}
_PLAN = DEGREES | {
    "tokens": "The length of the whole run, which gives its days and its cost.",
    "trainer": "The program that trains.",
    "micro_batch": SETTINGS["microbatch"],
    "zero": SETTINGS["ZeRO"],
    "shard": "How many of the data-parallel chips share one copy of what ZeRO shards.",
    "vpp": SETTINGS["chunks"],
    "first_stage_less": "Layers that the first stage gives up, to make room for the embedding.",
    "last_stage_less": "Layers that the last stage gives up, to make room for the head and the loss.",
    "schedule": SETTINGS["schedule"],
    "recompute": SETTINGS["recompute"],
    "sp": SETTINGS["sequence parallelism"],
    "tp_overlap": SETTINGS["tp overlap"],
    "document_len": "The mean length of the documents in a sequence, if attention stops at their ends.",
    "attention": "The kernel that computes attention.",
    "compile": "Run the model under torch.compile.",
    "dp_overlap": "Data-parallel traffic runs at the same time as the arithmetic.",
    "year": "The year of the trainer's version, which decides its defaults and its kernels.",
    "variables": "Values for the shell variables that the script reads.",
    "vocab": "The size of the vocabulary, if the launch file does not give it.",
}
_RECIPE = {key: field.description or "" for key, field in Recipe.model_fields.items()} | {
    "lora": "Pre-training, or a kind of fine-tuning. QLoRA is LoRA with the frozen weights in 4 bits.",
    "lora.rank": "The inner width of each adapter.",
    "lora.targets": "The matrices that get an adapter.",
    "lora.base": "How the frozen weights are stored.",
    "lora.fp32_activations": "Activations are kept in fp32, as some QLoRA scripts do.",
}
_BUDGET = {
    "law": "The formula that predicts the loss from a model's size and its tokens.",
    "inference_tokens": "Tokens that the model will process after training. More favour a smaller model.",
    "unique_tokens": "How much data you have. Training on more tokens than this repeats it.",
    "max_params": "The most parameters that the model may have.",
    "top_k": "How many experts each token goes to.",
}
MEANINGS = _SHARED | {
    f"{view}.{name}": meaning
    for view, meanings in {"plan": _PLAN, "plan.recipe": _RECIPE, "budget": _BUDGET}.items()
    for name, meaning in meanings.items()
}
