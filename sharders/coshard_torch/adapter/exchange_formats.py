"""From a plan's `exchange_dtype` to the codecs that run it, and from TorchRec's codecs to their name."""

from typing import Any

import torch
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs

from coshard.errors import InputError
from coshard.workload.codecs import PLAIN, ExchangeDtype, Format, Formats
from coshard_torch.tables.store import DTYPES
from coshard_torch.transport.codecs import Codecs, Quantised
from coshard_torch.upstream.torchrec import divides_gradients, precision_of


def codecs_named(exchange_dtype: ExchangeDtype, world_size: int) -> Codecs:
    """A quantised format runs as it would from a `qcomm_codecs_registry`."""
    forward, backward = Formats.named(exchange_dtype)
    return Codecs(_codec(forward, world_size).forward, _codec(backward, world_size).backward)


def codecs_given(given: Any, world_size: int) -> Codecs:
    """`given` is an entry of a `qcomm_codecs_registry`, or None where it lacks one."""
    if given is None:
        return Codecs(None, None)
    scale = 1 / world_size if divides_gradients() else 1.0
    return Codecs(Quantised(given.forward), Quantised(given.backward, scale))


def check_codecs(codecs: Codecs, exchange_dtype: ExchangeDtype, device: torch.device) -> None:
    """fbgemm has each codec for only some devices, so each is tried before a step depends on it."""
    try:
        for codec in filter(None, codecs):
            codec.decode(codec.encode(torch.ones(1, device=device), [1]), [1])
    except (RuntimeError, AttributeError, AssertionError) as error:
        reason, _, _ = str(error).partition("\n")
        raise InputError(
            f"vectors cannot be exchanged as {exchange_dtype} on {device.type}, since fbgemm says: {reason}; "
            "choose another exchange_dtype or codec"
        ) from None


def name_of(given: Any) -> ExchangeDtype:
    """Of such an entry. A codec that is not fbgemm's has no name, and counts as fp32."""
    formats = PLAIN if given is None else Formats(_format_of(given.forward), _format_of(given.backward))
    return formats.name


def _format_of(codec: Any) -> Format:
    precision = precision_of(codec)
    if precision in ("fp8", "mx4"):
        return Format(precision, max(1, codec.create_context().row_dim))
    return Format.named(precision or "fp32")


def _codec(sent_as: Format, world_size: int) -> Codecs:
    """For both ways."""
    if not sent_as.is_quantised:
        return Codecs.of_type(DTYPES[sent_as.precision])
    precision = CommType(sent_as.precision)
    groups: dict[str, Any] = {}
    if sent_as.precision != "int8":
        # A group of 0 is none. Left out, it would make TorchRec log a warning.
        group = sent_as.group if sent_as.group > 1 else 0
        groups = {f"{sent_as.precision}_quantize_dim{way}": group for way in ("", "_bwd")}
    return codecs_given(get_qcomm_codecs(QCommsConfig(precision, precision, **groups)), world_size)
