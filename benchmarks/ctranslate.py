"""An autoregressive model in CTranslate2: the same weights, vocabulary and text handling."""

import itertools

import ctranslate2
from ctranslate2.specs import Activation, TransformerSpec

THREAD_SETTINGS = {"2 threads a batch": (1, 2), "2 batches at once": (2, 1)}


def export_model(saved, directory, quantization="int8"):
    config, tokenizer = saved.config, saved.tokenizer
    assert (config.norm, config.initialization) == ("pre", "scaled")
    # Copies, since CTranslate2 quantizes in place.
    weights = {
        name: weight.float().numpy().copy() for name, weight in saved.get_state_dict().items()
    }
    spec = TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.heads,
        activation=Activation.GELU if config.activation == "gelu" else Activation.RELU,
    )
    # CTranslate2 caches the boundary token's index in its first shortlist, so it must be index 0.
    token_order = sorted(range(tokenizer.size), key=lambda token: token != tokenizer.boundary_id)
    embedding = weights["token_embedding"][token_order]
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = embedding
    spec.decoder.projection.weight = spec.decoder.embeddings.weight
    for name in ("encoder", "decoder"):
        _fill_stack(getattr(spec, name), name, weights)
    names = list(map(str, token_order))
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    boundary = names[0]
    spec.config.bos_token = spec.config.eos_token = spec.config.decoder_start_token = boundary
    spec.config.unk_token, spec.config.layer_norm_epsilon = names[1], 1e-5
    spec.validate()
    spec.optimize(quantization=quantization)
    directory.mkdir(exist_ok=True)
    spec.save(str(directory))
    if saved.lexicon:
        _write_vocabulary_map(saved.lexicon, boundary, directory / "vmap.txt")
    return directory


def _write_vocabulary_map(lexicon, boundary, path):
    """srcmtm's shortlists. The line with an empty key applies to every source."""
    rows = {
        "": [*lexicon.frequent.tolist(), boundary],
        **dict(enumerate(lexicon.translations.tolist())),
    }
    path.write_text(
        "".join(f"{key}\t{' '.join(map(str, set(row)))}\n" for key, row in rows.items())
    )


def _fill_stack(stack, name, weights):
    """srcmtm keeps each norm with the sublayer before it, and CTranslate2 with the one after."""
    stack.position_encodings.encodings = weights[f"{name}.position_embedding"]
    norm_prefix = f"{name}.add_norm"

    def fill_norm(norm):
        norm.gamma = weights[f"{norm_prefix}.norm_weight"]
        norm.beta = weights[f"{norm_prefix}.norm_bias"]

    for index, layer in enumerate(stack.layer):
        sublayers = [("self_attention", layer.self_attention, ["query_key_value", "output"])]
        if name == "decoder":
            sublayers.append(("cross_attention", layer.attention, ["query", "key_value", "output"]))
        sublayers.append(("feed_forward", layer.ffn, ["up_projection", "down_projection"]))
        for kind, sublayer, matrices in sublayers:
            fill_norm(sublayer.layer_norm)
            prefix = f"{name}.layers.{index}.{kind}"
            norm_prefix = f"{prefix}.add_norm"
            is_ffn = sublayer is layer.ffn
            linears = [sublayer.linear_0, sublayer.linear_1] if is_ffn else sublayer.linear
            for linear, matrix in zip(linears, matrices, strict=True):
                linear.weight = weights[f"{prefix}.{matrix}"]
            linears[-1].bias = weights[f"{norm_prefix}.bias"]
            if is_ffn:
                linears[0].bias = weights[f"{prefix}.bias"]
    fill_norm(stack.layer_norm)


class CTranslate2Peer:
    def __init__(self, directory, tokenizer, inter_threads, intra_threads, device="cpu"):
        self._tokenizer = tokenizer
        self._translator = ctranslate2.Translator(
            str(directory),
            device,
            inter_threads=inter_threads,
            intra_threads=intra_threads,
        )

    def translate(self, lines, beam=1, batch_size=64, shortlist=False):
        results = self._translator.translate_batch(
            self._encode(lines), beam_size=beam, max_batch_size=batch_size, use_vmap=shortlist
        )
        return self._decode(results)

    def translate_to_source_length(self, lines, beam, batch_size):
        """For untrained weights: sorted batches, each forced to its mean source length."""
        pending = []
        for batch in itertools.batched(sorted(self._encode(lines), key=len), batch_size):
            length = round(sum(map(len, batch)) / len(batch)) - 1
            limits = {"min_decoding_length": length, "max_decoding_length": length}
            pending += self._translator.translate_batch(
                list(batch), beam_size=beam, asynchronous=True, **limits
            )
        return self._decode(future.result() for future in pending)

    def _encode(self, lines):
        length_id = self._tokenizer.length_id
        return [list(map(str, [length_id, *tokens])) for tokens in self._tokenizer.encode(lines)]

    def _decode(self, results):
        return [self._tokenizer.decode(map(int, result.hypotheses[0])) for result in results]
