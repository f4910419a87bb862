"""`jaxemu demo`"""

import itertools
import time
import timeit
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxemu
from jaxemu.cli.common import Overwrite, check_output, save_model, say

_FOLDER = "jaxemu-demo"
_FILES = ("spectra.png", "figure9.png", "report.html", "model.npz")
_BATCH = 4096


def main(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Where to write.  [default: {_FOLDER}]")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit, test and draw an example, offline.

    It redoes Heitmann et al. (2009): it fits 37 Halofit spectra by HMC, and tests on 10 more. It
    draws predicted and true spectra in spectra.png, and the paper's Figure 9 in figure9.png. It
    also writes report.html and model.npz. Without --out or --overwrite, it makes a new folder.
    """
    folders = (Path(f"{_FOLDER}-{n}" if n > 1 else _FOLDER) for n in itertools.count(1))
    out = out or next(folder for folder in folders if overwrite or not folder.exists())
    picture, figure9, page, model = paths = [out / name for name in _FILES]
    for path in paths:
        check_output(path, overwrite)

    from jaxemu import report
    from jaxemu.core.atomic import atomic_write
    from jaxemu.cosmo import coyote

    k, z, training, tests = coyote.spectra()
    say(f"Fitting {len(training)} spectra of {len(z)} redshifts by {len(k)} wavenumbers.")
    start = time.perf_counter()
    emulator = jaxemu.fit(coyote.SPACE, coyote.DESIGN, training, transform="log")
    chains = emulator.info["diagnostics"]
    save_model(emulator, model, overwrite)
    print(
        f"Fitted by HMC in {time.perf_counter() - start:.0f} s: R-hat {chains['r_hat']:.3f}, "
        f"{chains['ess']:.0f} effective samples, {chains['divergences']} divergences."
    )

    tested = jaxemu.analysis.on_test_set(emulator, coyote.TESTS, tests)
    print(
        f"Error on the 10 cosmologies of Table 3: {tested.rms:.3%} rms, {tested.worst:.2%} at "
        f"worst (the paper: under 1%); {tested.coverage(2):.0%} lie within two error bars."
    )
    today = emulator.mapped(lambda spectra: spectra[:, 0])
    _print_gradient_and_speed(today, coyote.MODEL_0, k[-1])

    layout = report.power_layout(k, z)
    spectra = _plot_spectra(k, tests[:, 0], today.predict(coyote.TESTS))
    for path, figure in ((picture, spectra), (figure9, report.plot_errors(tested, layout))):
        with atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=150)
    report.write_report(
        emulator, page, test=(coyote.TESTS, tests), layout=layout, title="The Coyote Universe"
    )
    print(f"Wrote the picture {picture}, and {figure9}, {page} and {model}.")


def _plot_spectra(k: Any, truth: Any, predicted: "jaxemu.Prediction") -> Any:
    """The highest, middle and lowest of the test spectra (n, nk) at z = 0, and their errors."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.3), layout="constrained")
    panels = figure.subplot_mosaic("P0;P1;P2", sharex=True)
    spectra = panels["P"]
    by_height = truth.mean(axis=1).argsort()
    for place, run in enumerate(by_height[[-1, len(truth) // 2, 0]]):
        colour = f"C{place}"
        spectra.loglog(k, predicted.mean[run], color=colour)
        spectra.loglog(k[::6], truth[run, ::6], "k.", markersize=3)
        bar = 100 * predicted.std[run] / truth[run]
        errors = panels[str(place)]
        errors.plot(k, 100 * (predicted.mean[run] / truth[run] - 1), color=colour)
        for sigmas in (1, 2):
            errors.fill_between(k, -sigmas * bar, sigmas * bar, color=colour, alpha=0.17, lw=0)
        errors.sharey(panels["0"])
    spectra.legend(["emulated", "true (CAMB, Halofit)"], frameon=False)
    spectra.set(xlabel="k [1/Mpc]", ylabel="P(k) at z = 0 [Mpc³]", title="Three unseen cosmologies")
    panels["0"].set_title("Errors, and 1- and 2-sigma error bars")
    panels["1"].set_ylabel("emulated / true - 1 [%]")
    panels["2"].set_xlabel("k [1/Mpc]")
    return figure


def _print_gradient_and_speed(spectrum: "jaxemu.Model", point: Any, k_max: float) -> None:
    import jax
    import jax.numpy as jnp

    with_gradient = jax.jit(jax.value_and_grad(lambda theta: jnp.log(spectrum(theta)[-1])))
    slopes = zip(spectrum.space.names, with_gradient(point)[1].tolist(), strict=True)
    print(f"d ln P / d parameter for model 0, at k = {k_max:.2f} /Mpc and z = 0:")
    print("  " + ", ".join(f"{name} {slope:.4g}" for name, slope in slopes))

    def microseconds(function: Any, theta: Any) -> float:
        theta = jnp.asarray(theta)
        timer = timeit.Timer(lambda: jax.block_until_ready(function(theta)))
        return 1e6 * min(timer.repeat(repeat=30, number=1))

    jitted = jax.jit(spectrum)
    batch = spectrum.space.sample(_BATCH)
    print(
        f"One spectrum takes {microseconds(jitted, point):.0f} microseconds alone, "
        f"{microseconds(with_gradient, point):.0f} with that gradient, and "
        f"{microseconds(jitted, batch) / _BATCH:.2f} in a batch of {_BATCH}."
    )
