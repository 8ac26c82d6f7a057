"""The archive as OHIF reaches it, with the server's login: reading anything, and storing segmentations only."""

import re
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Depends, Header, Request, Response
from requests_toolbelt import MultipartDecoder
from requests_toolbelt.multipart.decoder import ImproperBodyPartContentException, NonMultipartContentTypeException

from vessel_tumor.annotation.submit import take_saved_seg
from vessel_tumor.errors import ArchiveFault, NotFound, Refusal
from vessel_tumor.server.auth.access import ANNOTATOR, CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.server.service import Service
from vessel_tumor.store.archive.dicomweb import DicomWeb
from vessel_tumor.store.cases.dicom_cases import case_ids
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, seg_in

router = guarded_router(prefix="/proxy/dicom")
# No part may be dots alone, which would lead to the archive's other interfaces.
DICOMWEB_PATH = re.compile(r"((qido|wado|stow)/)?(?P<path>(studies|series|instances)(/\w[\w.,-]*)*)/?", re.ASCII)
STORE_PATH = re.compile(r"((wado|stow)/)?studies(/[\d.]+)?/?")
# What the archive sends is data, never a page of this site.
INERT = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}


def _client(service: Service) -> DicomWeb:
    if not service.workspace.archive:
        raise NotFound("This server's studies are no DICOMweb archive.")
    return service.workspace.archive.client


def _case_of(service: Service, study: str) -> str:
    """Return the case id that a request names.

    For the audit trail, which gets no search's other words: they may be a patient's name.
    """
    if not re.fullmatch(r"[\d.]+", study):
        return ""
    ids = case_ids(study)
    return next((one for one in ids if one in service.workspace.studies.at_hand.cases), ids[0])


def _study_searched(request: Request) -> str:
    return request.query_params.get("StudyInstanceUID", "")


async def _content(request: Request) -> bytes:
    return await request.body()


@router.get("/{address:path}")
@needs(CLINICIAN, saw="archive")
def read(service: Served, who: Who, address: str, request: Request) -> Response:
    client = _client(service)
    if not (parts := DICOMWEB_PATH.fullmatch(address)):
        raise NotFound("That is not a DICOMweb path.")
    # OHIF does not always ask under the right service's name, so the path decides.
    path = parts["path"]
    kind: Literal["qido", "wado"] = "qido" if path.endswith(("studies", "series", "instances")) else "wado"
    who.subject = _case_of(service, path.partition("studies/")[2].partition("/")[0] or _study_searched(request))
    accept = {"Accept": request.headers.get("accept", "*/*")}
    reply = client.request(kind, "GET", path, params=request.url.query, headers=accept)
    return Response(reply.content, reply.status_code, INERT | {"Content-Type": reply.headers.get("content-type", "")})


@router.post("/{address:path}")
@needs(ANNOTATOR, did="stored segmentation")
def store(
    service: Served,
    who: Who,
    address: str,
    content: Annotated[bytes, Depends(_content)],
    content_type: Annotated[str, Header()] = "",
    x_label_checked: Annotated[bool, Header()] = False,
) -> Response:
    """Store a SEG in the archive.

    A correction becomes the label first, so that it is safe even if the archive fails.
    """
    client = _client(service)
    if not STORE_PATH.fullmatch(address):
        raise NotFound("That is not where DICOMweb stores objects.")
    try:
        instances = [part.content for part in MultipartDecoder(content, content_type).parts]
    except (ImproperBodyPartContentException, NonMultipartContentTypeException, AttributeError, ValueError):
        raise Refusal("The body is not multipart/related DICOM.") from None
    with service.workspace.temporary_folder() as folder:
        files = [folder / f"{number}{SEG_EXTENSION}" for number in range(len(instances))]
        for file, instance in zip(files, instances, strict=True):
            file.write_bytes(instance)
            who.subject = _case_of(service, seg_in(file).study_uid)
        refusals = [take_saved_seg(service.workspace, file, who.name, checked=x_label_checked) for file in files]
    refusal = " ".join(filter(None, refusals))
    try:
        reply = client.store(instances)
    except ArchiveFault as fault:
        raise ArchiveFault(f"{fault} {refusal or 'The label is stored on this server, and counts.'}") from None
    headers = INERT | {"Content-Type": reply.headers.get("content-type", "")}
    return Response(
        reply.content, reply.status_code, headers | ({"X-Label-Refusal": quote(refusal)} if refusal else {})
    )
