"""Fits a conversation's ids into a row, by whole turns where that can be done."""

from llm_jax.data.readers.task_kind import EncodedExample, Room


def keep_first_turns(example: EncodedExample, room: Room) -> EncodedExample | None:
    """A whole conversation ends with the last answer that fits. Failing that, its first answer loses its end."""
    assert example.learned is not None
    fitting = room.length + 1 - len(example.input)
    if fitting < 1:
        return None
    learned = example.learned
    ends = (end for end in range(fitting, 0, -1) if learned[end - 1] and not learned[end])
    end = next(ends, fitting)
    return example._replace(target=example.target[:end], learned=learned[:end])


def keep_last_turns(example: EncodedExample, room: Room) -> EncodedExample | None:
    """One answer's history loses its oldest turns, but not its system turn. `marks` are where the user's turns start.

    An answer that is cut has no closing token, which would teach the model to stop in the middle of a sentence.
    """
    history_room = room.length if room.target_length else room.length + 1 - len(example.target)
    history = example.input
    for start in example.marks[1:]:
        if len(history) <= history_room:
            break
        history = example.input[: example.marks[0]] + example.input[start:]
    if room.target_length:
        *text, eos = history  # As in T5, an input loses its end and keeps its EOS.
        return EncodedExample([*text[: room.length - 1], eos], example.target[: room.target_length])
    fitting = room.length + 1 - len(history)
    return EncodedExample(history, example.target[:fitting]) if fitting > 0 else None
