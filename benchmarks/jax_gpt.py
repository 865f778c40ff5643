"""The GPT training step in JAX."""

import jax
import jax.numpy as jnp
import models


def _shapes(config):
    width = config.width
    layers = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
    }
    layers |= {"mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    weights = {
        f"h.{k}.{name}": shape for k in range(config.layers) for name, shape in layers.items()
    }
    weights["ln_f"] = (width,)
    biases = {
        f"{name}.bias": shape[:1] for name, shape in weights.items() if config.options.get("bias")
    }
    weights |= {"wte": (config.vocab, width), "wpe": (config.context, width)}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _loss(params, config, tokens, targets, key):
    p = config.options.get("dropout", 0.0)
    keys = iter(jax.random.split(key, 3 * config.layers + 1))

    def drop(x):
        return (
            jnp.where(jax.random.bernoulli(next(keys), 1 - p, x.shape), x / (1 - p), 0) if p else x
        )

    def linear(name, x):
        return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * params[f"{name}.weight"] + params.get(f"{name}.bias", 0)

    x = drop(params["wte.weight"][tokens] + params["wpe.weight"])
    for k in range(config.layers):
        parts = jnp.split(linear(f"h.{k}.attn.c_attn", norm(f"h.{k}.ln_1", x)), 3, -1)
        q, key_, v = (
            part.reshape(*tokens.shape, config.heads, -1).swapaxes(1, 2) for part in parts
        )
        scores = jnp.where(
            jnp.tri(config.context, dtype=bool), q @ key_.mT / q.shape[-1] ** 0.5, -jnp.inf
        )
        mixed = (drop(jax.nn.softmax(scores)) @ v).swapaxes(1, 2).reshape(x.shape)
        x = x + drop(linear(f"h.{k}.attn.c_proj", mixed))
        hidden = jax.nn.gelu(linear(f"h.{k}.mlp.c_fc", norm(f"h.{k}.ln_2", x)), approximate=False)
        x = x + drop(linear(f"h.{k}.mlp.c_proj", hidden))
    log_probabilities = jax.nn.log_softmax(linear("wte", norm("ln_f", x)))
    return -jnp.take_along_axis(log_probabilities, targets[..., None], -1).mean()


def training_step(config, adamw):
    (beta1, beta2), lr = adamw["betas"], adamw["lr"]
    params = {
        name: jnp.asarray(models.initial_weights(name, shape))
        for name, shape in _shapes(config).items()
    }
    state = [
        params,
        jax.tree.map(jnp.zeros_like, params),
        jax.tree.map(jnp.zeros_like, params),
        jnp.int32(0),
    ]

    def update(state, tokens, targets):
        params, mean, square, t = state
        loss, grads = jax.value_and_grad(_loss)(params, config, tokens, targets, jax.random.key(t))
        scale = jnp.minimum(1, 1 / (jnp.sqrt(sum((g * g).sum() for g in grads.values())) + 1e-6))
        t = t + 1
        mean = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g * scale, mean, grads)
        square = jax.tree.map(
            lambda v, g: beta2 * v + (1 - beta2) * (g * scale) ** 2, square, grads
        )

        def moved(w, m, v):
            direction = m / (1 - beta1**t) / (jnp.sqrt(v / (1 - beta2**t)) + 1e-8)
            return w - lr * (direction + adamw["weight_decay"] * w)

        return [jax.tree.map(moved, params, mean, square), mean, square, t], loss

    update = jax.jit(update, donate_argnums=0)

    def step(tokens, targets):
        state[:], loss = update(state, tokens, targets)
        return jax.block_until_ready((state, loss))[1]

    return step
