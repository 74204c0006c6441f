"""Turns the selected builds into what the host is to install, with the reason for each step."""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import Stack
from gpuferry.core.system.errors import FerryError
from gpuferry.plan.stack.builds import (
    USUAL_PYTHON,
    Build,
    Choice,
    FrameworkBounds,
    Machine,
    is_older,
    numbers,
    table,
)
from gpuferry.plan.stack.dates import pythons_of
from gpuferry.plan.stack.requested import Requested, exact_python, overlap
from gpuferry.plan.stack.selection import (
    BUILDS,
    LAST_CUDNN_FOR_OLD_GPUS,
    common_pythons,
    needs_old_cudnn,
    select,
)

_LEAST_BYTES_WITH_CUDA = 4 * 10**9  # TensorFlow 2.12 takes 5.1 GB, and 2.22 takes 7.3
_OWN_CUDA_EXTRA = {"tensorflow": "and-cuda", "jax": "cuda12"}


def refine(
    stack: Stack,
    machine: Machine,
    resolved: Sequence[FrameworkBounds],
    *,
    site_cuda: bool,
    tensorflow_1: str | None = None,
) -> Choice:
    """Pin the stack's frameworks, and add CUDA unless `site_cuda` says that modules provide it.

    `tensorflow_1` names a place where the code uses a name that only TensorFlow 1 has.
    """
    named = set(map(name_of, stack.requirements))
    if "tensorflow-gpu" in named:
        named.add("tensorflow")
    passed_over = {"tensorflow"} if "tensorflow-cpu" in named else set()  # by the user's choice
    indirect = [found for found in resolved if found.name not in named | passed_over]

    def write(added: Sequence[FrameworkBounds]) -> Choice:
        lines = [*stack.requirements, *(found.name for found in added)]
        recipe = _Recipe(stack._replace(requirements=lines), machine, resolved, site_cuda)
        return recipe.write_for_tensorflow_1(tensorflow_1) if tensorflow_1 else recipe.write()

    try:
        return write(indirect)
    except FerryError as refusal:
        # Retry without the frameworks that are only required indirectly. Keep an indirect PyTorch
        # if the user named no framework.
        kept = [found for found in indirect if found.name == "torch" and named.isdisjoint(BUILDS)]
        if kept == indirect or not (choice := write(kept)).frameworks:
            raise
        names = " and ".join(found.name for found in indirect if found not in kept)
        warning = f"{names}, which other packages require, may not use the GPU: {refusal.message}"
        return choice._replace(warnings=[*choice.warnings, warning])


class _Recipe:
    """Builds up the requirements in two forms: narrow ones, and looser ones to fall back on."""

    def __init__(
        self, stack: Stack, machine: Machine, resolved: Sequence[FrameworkBounds], site_cuda: bool
    ) -> None:
        self._stack = stack
        self._machine = machine
        self._brings_cuda = machine.on_gpu and not site_cuda
        self._reasons = [
            f"{found.requirement} is what uv resolves"
            + (f" for {', '.join(found.via)}" if found.via else "")
            for found in resolved
        ]
        self._warnings: list[str] = []
        self._lines = [self._by_its_present_name(line) for line in stack.requirements]
        self._looser = list(self._lines)
        self._resolved = resolved
        self._requested = self._limited_by([])
        # An earlier job's framework is kept, unless the requirements now rule it out.
        self._kept = list(filter(self._is_still_wanted, stack.preferred))
        self._requested = self._limited_by(self._kept)

    def write_for_tensorflow_1(self, evidence: str) -> Choice:
        """Write the recipe with TensorFlow 1, unless a pin rules that out."""
        evidence += ", which only TensorFlow 1 has"
        name = "tensorflow" if "tensorflow" in self._requested else "tensorflow-cpu"
        allows_2 = name in self._requested and self._requested.allows(name, ">=2")
        old = self._limited_by([*self._kept, "tensorflow<2"])
        if "tensorflow" not in old or not any(
            old.admits(build) and old.goes_with(build) and not old.conflict(build)
            for build in BUILDS["tensorflow"](self._machine)
        ):
            warning = f"{evidence}; your pins, Python or packages rule that out, so it may fail"
            self._warnings += [warning] if allows_2 else []
            return self.write()
        old.of_code["tensorflow"] = "<2"
        self._requested, overrule = old, "--with 'tensorflow>=2' if that code never runs"
        self._warnings += [f"{evidence}, so the job gets that; {overrule}"] if allows_2 else []
        try:
            return self.write()
        except FerryError as refusal:
            hint = f"{refusal.hint}, or {overrule}"
            raise FerryError(f"{evidence}; but {refusal.message}", hint) from None

    def _limited_by(self, limits: Sequence[str]) -> Requested:
        stack = self._stack
        constraints = [*stack.constraints, *limits]
        return Requested(
            self._lines, constraints, stack.python, self._machine, self._resolved, stack.as_of
        )

    def write(self) -> Choice:
        builds, beyond_tables, rejections = select(self._requested, self._machine)
        frameworks = [*(build.framework for build in builds), *beyond_tables]
        self._reasons += [f"passed over: {reason}" for reason in rejections]
        for build in builds:
            self._add(build, builds)
        for framework in beyond_tables:
            self._add_unknown(framework)
        if self._machine.on_gpu and "tensorflow-cpu" in self._requested and not frameworks:
            self._warnings.append(
                "tensorflow-cpu cannot use the GPU; require tensorflow, or --gpus 0"
            )
        if self._machine.on_gpu and builds and not self._machine.capabilities:
            self._reasons.append(
                "the GPU's compute capability is unknown, so only the driver counted"
            )
        conda = [spec for build in builds for spec in build.conda if self._brings_cuda]
        as_of = max(filter(None, (build.as_of for build in builds)), default=None)
        if as_of := as_of if len(builds) == 1 and not self._stack.as_of else None:
            self._reasons.append(
                f"other packages as of {as_of}, since later ones break {builds[0]}"
            )
        backends = [build.torch_backend for build in builds if not self._stack.has_own_indexes]
        stack = self._stack._replace(
            python=self._python(builds),
            requirements=self._lines,
            looser=self._looser if self._looser != self._lines or as_of else (),
            constraints=[*self._stack.constraints, *self._limits(builds)],
            conda=conda,
            disk_bytes=_LEAST_BYTES_WITH_CUDA if builds and self._brings_cuda else 0,
            as_of=as_of,
            torch_backend=next(filter(None, backends), None),
        )
        versions = {build.framework: build.version for build in builds}
        choice = Choice(stack, frameworks, self._reasons, self._warnings, versions)
        if not builds or not self._machine.on_gpu:
            return choice
        # With PyTorch beside it, a framework runs on PyTorch's libraries.
        provider = next((build for build in builds if build.framework == "torch"), builds[0])
        site_cuda, site_cudnn = provider.built_with or (None, None)
        return choice._replace(
            cuda=provider.cuda if self._brings_cuda else site_cuda or provider.cuda,
            cudnn=self._requested.cudnn_pin(provider)
            or (provider.cudnn if self._brings_cuda else site_cudnn or provider.cudnn),
            site_cuda=site_cuda,
            site_cudnn=site_cudnn,
        )

    def _add(self, build: Build, everyone: Sequence[Build]) -> None:
        wanted = self._requested.specifier(build.framework)
        by = f" by that day; it is of {build.published}" if self._stack.as_of else ""
        self._reasons.append(f"{build} is the newest that fits{f' {wanted}' if wanted else ''}{by}")
        self._warnings += filter(None, [build.caveat])
        has_torch = any(other.framework == "torch" for other in everyone)
        can_borrow = has_torch and build.framework != "torch" and not build.conda
        own_cuda = self._brings_cuda and not can_borrow
        package = (build.package if self._machine.on_gpu else None) or build.framework
        extras = {extra for extra in self._requested.extras(build.framework) if "cuda" not in extra}
        if build.extra and (own_cuda or (self._machine.on_gpu and build.framework == "jax")):
            extras.add(build.extra if self._brings_cuda else f"{build.extra}-local")
        name = package + (f"[{','.join(sorted(extras))}]" if extras else "")
        major, minor, _ = numbers(build.version)
        exact = next((str(s) for s in wanted if s.operator == "==" and "*" not in s.version), None)
        narrowed = f"{name}{exact or wanted & f'~={build.version}'}"
        # Should the project's other pins not allow that, an older release may still do, if it
        # brings its own CUDA.
        is_self_contained = build.extra or build.framework == "torch" or not self._brings_cuda
        loosened = f"{name}{wanted & f'<{major}.{minor + 1}'}" if is_self_contained else narrowed
        self._replace(build.framework, narrowed, loosened)
        if own_cuda:
            self._add_cuda(build, is_alone=len(everyone) == 1)
        elif self._brings_cuda and build.framework == "tensorflow":
            self._require(f"nvidia-cuda-nvcc-cu{numbers(build.cuda)[0]}")
            self._reasons.append(f"{build} uses PyTorch's CUDA libraries")
        elif self._machine.on_gpu and not self._brings_cuda and build.built_with:
            wanted_of_site = "CUDA {} and cuDNN {}".format(*build.built_with)
            self._reasons.append(
                f"your modules must give {wanted_of_site}, or later of those majors"
            )
        if build.framework == "torch":
            self._add_pytorchs_companions(build)
        if build.framework == "tensorflow":
            self._add_tensorflows_companions(build)

    def _add_cuda(self, build: Build, *, is_alone: bool) -> None:
        source = "conda-forge" if build.conda else "NVIDIA's wheels"
        cudnn = f" and cuDNN {build.cudnn}" if build.cudnn else ""
        driver = build.least_driver(self._machine.capabilities)
        self._reasons.append(
            f"CUDA {build.cuda}{cudnn}: from {source}, for driver {driver} or newer"
        )
        pinned = self._requested.cudnn_pin(build)
        is_old = needs_old_cudnn(self._machine) and self._machine.capabilities
        if pinned and is_old and numbers(pinned) > numbers(LAST_CUDNN_FOR_OLD_GPUS):
            self._warnings.append(
                f"cuDNN {pinned} has dropped this GPU; {LAST_CUDNN_FOR_OLD_GPUS} has it"
            )
        if build.torch_backend:
            self._reasons.append(f"the {build.torch_backend} build comes from PyTorch's own index")
        if is_alone or not build.extra:
            for wheel in build.wheels:
                self._require(wheel, in_looser=not build.extra)
        if not all(map(build.has_machine_code_for, self._machine.capabilities)):
            self._reasons.append(
                "the driver compiles code for this GPU at first, which takes minutes"
            )

    def _add_pytorchs_companions(self, build: Build) -> None:
        if "numpy" not in self._requested:
            self._require("numpy")  # PyTorch warns at import without it, and ferry's checks use it
        suffix = f"+cu{build.cuda.replace('.', '')}"
        is_suffixed = suffix in str(self._requested.specifier("torch"))
        if is_suffixed and not (build.torch_backend or self._stack.has_own_indexes):
            self._reasons.append(f"PyPI has the {suffix} build, without that suffix")
            for lines in (self._lines, self._looser):
                lines[:] = [line.replace(suffix, "") for line in lines]

    def _add_tensorflows_companions(self, build: Build) -> None:
        if numbers(build.version) >= (2, 22) and "tensorboard" not in self._requested:
            self._require("tensorboard", in_looser=False)
            self._reasons.append(
                "tensorboard is added, as tf.summary needs it and no longer brings it"
            )
        if "tensorrt" not in self._requested or self._requested.specifier("tensorrt"):
            return
        if build.tensorrt:
            self._replace("tensorrt", *[f"tensorrt=={build.tensorrt}"] * 2)
            self._reasons.append(f"TensorRT {build.tensorrt} is the one that {build} loads")
        else:
            self._warnings.append(f"no TensorRT on PyPI works with {build}; 2.12 to 2.14 have one")

    def _add_unknown(self, framework: str) -> None:
        wanted, extras = self._requested.specifier(framework), self._requested.extras(framework)
        self._reasons.append(
            f"{framework}{wanted} is not in ferry's tables, so its own metadata decides"
        )
        extra = _OWN_CUDA_EXTRA.get(framework)
        has_own = self._requested.is_from_url(framework) or any("cuda" in name for name in extras)
        newest = next(BUILDS[framework](self._machine))
        names = (framework, *newest.released_with)
        is_newer = all(self._requested.allows(name, f">{newest.version}") for name in names)
        is_newer &= self._requested.is_published(newest)
        if framework == "jax" and self._stack.as_of and not is_newer:
            self._require("jaxlib")  # old JAX releases do not require it themselves
        if self._machine.on_gpu and "+cpu" in str(wanted):
            self._warnings.append(f"{framework}{wanted} cannot use the GPU")
        elif extra and self._brings_cuda and not has_own and not is_newer:
            self._warnings.append(
                f"ferry brings no CUDA for {framework}{wanted}; --module cuda/VERSION uses a site's"
            )
        elif extra and self._brings_cuda and not has_own:
            least, driver = table("cuda")["compatible_drivers"]["12"], self._machine.driver
            if driver and is_older(driver, least):
                raise FerryError(
                    f"{framework}[{extra}] needs NVIDIA driver {least} or newer, "
                    f"and {self._machine.name} has {driver}",
                    "--on another host, or --python with an environment that works there",
                )
            self._replace(
                framework, *[f"{framework}[{','.join(sorted({*extras, extra}))}]{wanted}"] * 2
            )

    def _python(self, builds: Sequence[Build]) -> str | None:
        wanted = self._stack.python
        if not builds or exact_python(wanted):
            return wanted
        possible = pythons_of(self._stack.as_of, common_pythons(builds, self._requested))
        if "torchvision" in self._requested or "torchaudio" in self._requested:
            for newest in filter(None, (build.libraries_python for build in builds)):
                possible = [minor for minor in possible if minor <= newest] or possible
        supported = f"3.{possible[0]} to 3.{possible[-1]} would do"
        supported += " on that day" if self._stack.as_of else ""
        if (hosts := self._machine.python) and numbers(hosts)[1] in possible:
            self._reasons.append(f"Python {hosts} is the host's own; {supported}")
            return wanted
        minor = min(possible, key=lambda minor: abs(minor - USUAL_PYTHON))
        self._reasons.append(f"Python 3.{minor}; {supported}")
        return f"3.{minor}"

    def _limits(self, builds: Sequence[Build]) -> list[str]:
        """Return the bounds that a framework needs and does not always declare."""
        limits = ((name, b.companions.get(name)) for b in builds for name in ("numpy", "protobuf"))
        found = [name + limit for name, limit in limits if limit]
        found += [  # some companion releases name no framework, so uv would take the newest
            f"{name}{clause}"
            for build in builds
            for name, versions in build.released_with.items()
            for clause in SpecifierSet(versions)
            if clause.operator == "<" and self._requested.allows(name, versions)
        ]
        if self._stack.as_of:  # on PyTorch's own index, no date keeps later patches out
            found += [f"torch<={build.version}" for build in builds if build.framework == "torch"]
        if needs_old_cudnn(self._machine) and not self._requested.specifier("nvidia-cudnn-cu12"):
            has_torch = any(build.framework == "torch" for build in builds)  # torch pins its cuDNN
            found += [f"nvidia-cudnn-cu12<={LAST_CUDNN_FOR_OLD_GPUS}"] if not has_torch else []
        return found

    def _replace(self, name: str, line: str, looser_line: str) -> None:
        self._lines = [*(other for other in self._lines if name_of(other) != name), line]
        self._looser = [*(other for other in self._looser if name_of(other) != name), looser_line]

    def _require(self, line: str, *, in_looser: bool = True) -> None:
        if not self._requested.specifier(name_of(line) or ""):
            self._lines.append(line)
            if in_looser:
                self._looser.append(line)

    def _is_still_wanted(self, pin: str) -> bool:
        name, _, version = pin.partition("==")
        if not (name in BUILDS and version and self._requested.specifier(name).contains(version)):
            return False
        builds = filter(self._requested.is_published, BUILDS[name](self._machine))
        return not self._stack.as_of or any(numbers(version) <= numbers(b.version) for b in builds)

    def _by_its_present_name(self, line: str) -> str:
        if name_of(line) != "tensorflow-gpu":
            return line
        asked = Requirement(line)
        if asked.url or not overlap(asked.specifier, SpecifierSet(">=1.13")):
            return line
        self._reasons.append("tensorflow-gpu is planned as tensorflow, its name from 2.1 on")
        return re.sub(r"^[\w.-]+", "tensorflow", line)
