"""The sample that `llm-jax train` ends with."""

from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.inference.language_model import LanguageModel
from llm_jax.objectives.base import Sample

SAMPLE_TOKENS = 32


def write_sample(kind: Sample, model: LanguageModel, data: TrainingData) -> str:
    """Held-out text, with the model's words in brackets."""
    tokens = min(SAMPLE_TOKENS, model.config.max_length // 4 or 1)  # The prompt may take half of a short model.
    if kind == "restore":
        given, target = data.sample_example()
        tokens = max(min(tokens, len(target) - 1), 1)  # The row had room for so many.
        (written,) = model.generate_ids([given.tolist()], max_new_tokens=tokens)
        return f"{data.show(given)}\n[{data.show(written)}]"
    if kind == "generate" and data.tokenizer.chat_template:
        given, _ = data.sample_example()
        if len(given) > 1:  # As text, a conversation's prompt would lose the EOS that closes its turns.
            (written,) = model.generate_ids([given.tolist()], max_new_tokens=tokens)
            return f"{data.tokenizer.decode(given, specials=True)}[{data.tokenizer.decode(written)}]"
    prompt = data.sample_prompt()
    if kind == "fill_blanks" and "<extra_id_0>" in prompt:
        return model.fill_blanks([prompt], max_new_tokens=tokens)[0]
    return f"{prompt}[{model.generate([prompt], max_new_tokens=tokens)[0]}]"
