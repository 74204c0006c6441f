"""The volume that ferry claims for a holder, and the Service that leads pods to that holder.

Both outlive the holder's pod. Only `clean` deletes a claim that a holder has used.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuferry.backends.kubernetes import manifests, observation
from gpuferry.backends.kubernetes.kubectl import Forbidden, Kubectl
from gpuferry.backends.kubernetes.manifests import Site
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

SCRATCH_HINT = "`volume = false` for this target in config.toml, to keep outputs on a scratch disk"


class HolderStorage:
    def __init__(self, kubectl: Kubectl, site: Site) -> None:
        self._kubectl = kubectl
        self._site = site
        self._claim = f"persistentvolumeclaim/{site.holder}"
        self._service = f"service/{site.holder}"

    def find(self) -> Json | None:
        """Return the holder's claim, or None if there is none or the user may not read claims."""
        if not self._site.settings.volume:
            with suppress(Forbidden):
                return self._kubectl.find(self._claim)
        return None

    def create(self) -> Json:
        with self._refusing():
            self._kubectl.create([manifests.claim(self._site)], None)
            claim: Json = self._kubectl.json("get", self._claim)
        return claim

    def service_address(self) -> str:
        """Return the Service's address, after creating the Service if it is missing."""
        with self._refusing():
            if not (service := self._kubectl.find(self._service)):
                self._kubectl.create([manifests.service(self._site)], None)
                service = self._kubectl.json("get", self._service)
        return str(service["spec"]["clusterIP"])

    def record_image(self, claim: Json, image: str) -> None:
        """Record the running holder's image on the claim, since the image's user owns the files."""
        if image_of(claim) != image:
            with self._refusing():
                annotations = {manifests.IMAGE_ANNOTATION: image}
                self._kubectl.add_metadata(self._claim, annotations=annotations)

    def refusal_to_bind(self, claim: Json) -> FerryError | None:
        """Return the error for a claim that will not get a volume."""
        if is_bound(claim):
            return None
        events: list[Json] = []
        with suppress(Forbidden):
            about = f"--field-selector=involvedObject.uid={claim['metadata']['uid']}"
            events = self._kubectl.items("events", about)
        if not (why := observation.why_unbound(claim, events)):
            return None
        return FerryError(
            f"{self._kubectl.name} has no volume for your outputs: {why}",
            f"a `storage-class` from `kubectl get storageclass`; or {SCRATCH_HINT}",
        )

    def delete(self) -> None:
        # One at a time, since a user can lack the right to one kind.
        for name in (self._claim, self._service):
            with suppress(Forbidden):
                self._kubectl.delete([name], waits=False)

    def delete_if_pending(self) -> None:
        if (claim := self.find()) and not is_bound(claim):
            self.delete()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Forbidden as error:
            why = error.message.partition(" forbids it: ")[2]
            way_out = "ask for the Role in docs/kubernetes.md"
            if "quota" in why or "storage usage" in why:
                way_out = "another `volume-size` or `storage-class`, or ask for more quota"
            raise Forbidden(
                f"{self._kubectl.name} cannot keep your outputs on a volume: {why}",
                f"{way_out}; or {SCRATCH_HINT}",
            ) from None


def is_bound(claim: Json) -> bool:
    """Say whether the claim has ever had a volume, and so may hold files."""
    return bool(claim["spec"].get("volumeName"))


def is_being_deleted(claim: Json) -> bool:
    return "deletionTimestamp" in claim["metadata"]


def image_of(claim: Json) -> str | None:
    image: str | None = claim["metadata"].get("annotations", {}).get(manifests.IMAGE_ANNOTATION)
    return image
