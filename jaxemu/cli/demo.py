"""`jaxemu demo`"""

import time
import timeit
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxemu.cli.common import Overwrite, check_output, save_model, say

_BATCH = 4096


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("jaxemu-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Redo Heitmann et al. (2009), offline: fit 37 Halofit spectra by HMC, and test on 10 more.

    It writes model.npz, the paper's Figure 9 as figure9.png, and report.html.
    """
    model, figure, page = (out / name for name in ("model.npz", "figure9.png", "report.html"))
    for path in (model, figure, page):
        check_output(path, overwrite)

    from jaxemu import analysis, report
    from jaxemu.core.atomic import atomic_write
    from jaxemu.cosmo import coyote
    from jaxemu.fitting.fit import fit

    k, z, training, tests = coyote.spectra()
    say(f"Fitting {len(training)} spectra of {len(z)} redshifts by {len(k)} wavenumbers.")
    start = time.perf_counter()
    emulator = fit(coyote.SPACE, coyote.DESIGN, training, transform="log")
    chains = emulator.info["diagnostics"]
    save_model(emulator, model, overwrite)
    print(
        f"Fitted by HMC in {time.perf_counter() - start:.0f} s: R-hat {chains['r_hat']:.3f}, "
        f"{chains['ess']:.0f} effective samples, {chains['divergences']} divergences."
    )

    tested, layout = analysis.on_test_set(emulator, coyote.TESTS, tests), report.power_layout(k, z)
    print(
        f"Error on the 10 cosmologies of Table 3: {tested.rms:.3%} rms, {tested.worst:.2%} at "
        f"worst (the paper: under 1%); {tested.coverage(2):.0%} lie within two error bars."
    )
    _print_gradient_and_speed(emulator, coyote.MODEL_0, k[-1])
    with atomic_write(figure) as file:
        report.plot_errors(tested, layout).savefig(file, format="png", dpi=150)
    report.write_report(
        emulator, page, test=(coyote.TESTS, tests), layout=layout, title="The Coyote Universe"
    )
    print(f"Wrote {model}, {figure} and {page}.")


def _print_gradient_and_speed(emulator: Any, point: Any, k_max: float) -> None:
    import jax
    import jax.numpy as jnp

    today = emulator.mapped(lambda spectra: spectra[:, 0])
    with_gradient = jax.jit(jax.value_and_grad(lambda theta: jnp.log(today(theta)[-1])))
    slopes = zip(emulator.space.names, with_gradient(point)[1].tolist(), strict=True)
    print(f"d ln P / d parameter for model 0, at k = {k_max:.2f} /Mpc and z = 0:")
    print("  " + ", ".join(f"{name} {slope:.4g}" for name, slope in slopes))

    def microseconds(function: Any, theta: Any) -> float:
        on_device = jnp.asarray(theta)
        times = timeit.repeat(
            lambda: jax.block_until_ready(function(on_device)), number=1, repeat=30
        )
        return 1e6 * min(times)

    jitted, batch = jax.jit(today), emulator.space.sample(_BATCH)
    print(
        f"One spectrum takes {microseconds(jitted, point):.0f} microseconds alone, "
        f"{microseconds(with_gradient, point):.0f} with that gradient, and "
        f"{microseconds(jitted, batch) / _BATCH:.2f} in a batch of {_BATCH}."
    )
