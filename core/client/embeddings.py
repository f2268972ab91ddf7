"""The one embedding path, which every HTTP dialect takes: check and tokenize the inputs, for `EngineClient.embed`."""

from array import array
from collections.abc import Sequence

from tplocal.core.client.engine_client import EngineClient
from tplocal.core.errors import InputError
from tplocal.core.protocol.requests import EmbeddingRequest
from tplocal.core.text.embedding_inputs import InputEncoder

# Of one request.
MAX_INPUTS = 2048
MAX_TOTAL_TOKENS = 2**20
MAX_TOTAL_NUMBERS = 2**22


def embedding_request(
    client: EngineClient,
    inputs: Sequence[str | list[int]],
    *,
    truncate: bool = False,
    max_tokens: int | None = None,
    dimensions: int | None = None,
    normalize: bool = False,
    prompt_name: str | None = None,
) -> EmbeddingRequest:
    """With `truncate`, an input is cut to the context, or to `max_tokens` if that is less. Otherwise it is refused.

    With `normalize`, the vectors have unit length even if the model's own have not.
    """
    spec = client.plan.require_embedder()
    if not 0 < len(inputs) <= MAX_INPUTS:
        remedy = f"Send from 1 to {MAX_INPUTS:,} at once."
        raise InputError(f"The request has {len(inputs):,} inputs.", remedy)
    dimensions = spec.dimensions if dimensions is None else dimensions
    if not 0 < dimensions <= spec.dimensions:
        raise InputError(f"For this model, dimensions must be from 1 to {spec.dimensions}, not {dimensions}.")
    if len(inputs) * dimensions > MAX_TOTAL_NUMBERS:
        message = f"The request's vectors would have more than {MAX_TOTAL_NUMBERS:,} numbers in all."
        raise InputError(message, f"Send at most {MAX_TOTAL_NUMBERS // dimensions:,} inputs at once.")

    context = client.plan.parallel.context
    encoder = InputEncoder(client.codec, spec, min(context, max_tokens or context), truncate, prompt_name)
    packed = []
    total_tokens = 0
    for index, given in enumerate(inputs):
        name = f"The input at index {index}" if len(inputs) > 1 else "The input"
        tokens = encoder.encode(given, name)
        client.check_tokens(tokens, name)
        total_tokens += len(tokens)
        if total_tokens > MAX_TOTAL_TOKENS:
            message = f"The request's inputs have more than {MAX_TOTAL_TOKENS:,} tokens in all."
            raise InputError(message, "Send fewer at once.")
        packed.append(array("i", tokens).tobytes())
    return EmbeddingRequest(
        id=0,  # until it is submitted
        inputs=packed,
        dimensions=dimensions,
        normalize=normalize or (spec.normalizes and dimensions < spec.dimensions),
        num_unpooled_tokens=encoder.num_unpooled_tokens() if isinstance(inputs[0], str) else 0,
    )
