"""Pascal VOC: an XML file of boxes for each image."""

from xml.etree import ElementTree

from finetune._internal.files import report_damage
from finetune.data.index import normalize_class_name
from finetune.data.readers.files.tree import get_stem
from finetune.data.readers.regions.source import AnnotatedImage, Annotations, Region, RegionSource
from finetune.data.targets import DIFFICULT, OBJECT
from finetune.errors import FinetuneError


def read_voc(source: RegionSource) -> Annotations | None:
    texts = {path: source.read_text(path) for path in source.list_files(".xml")}
    if not any("<bndbox>" in text for text in texts.values()):
        return None
    images, skipped = [], {}
    for path, text in texts.items():
        name = source.tree.get_name(path)
        with report_damage(name, "Expected Pascal VOC's XML. Correct the file, or remove it."):
            try:
                root = ElementTree.fromstring(text.strip() or "<annotation/>")
            except ElementTree.ParseError as error:
                raise ValueError(error) from error
            if root.tag != "annotation":
                continue
            regions = [*map(_parse_object, root.findall("object"))]
        # Files are often renamed after they are annotated, so the file's own stem comes first.
        stems = get_stem(path), get_stem((root.findtext("filename") or "").strip())
        if image := source.find_image(path, stems):
            size = [(root.findtext(f"size/{key}") or "").strip() for key in ("width", "height")]
            stated_size = [int(text) for text in size if text.isdecimal()]
            images.append(AnnotatedImage(source.create_sample(image), regions, stated_size))
        elif not source.config.exclude:
            skipped[name] = "no image has its name"
    if not images:
        raise FinetuneError(f"none of the XML files in {source.tree.root} matches an image.")
    annotations = source.add_backgrounds("Pascal VOC annotations", images)
    annotations.index.skipped.update(skipped)
    return annotations


def _parse_object(element: ElementTree.Element) -> Region:
    def read_field(key: str) -> str:
        if not (text := (element.findtext(key) or "").strip()):
            raise ValueError(f"an object has no {key}")
        return text

    keys = ("xmin", "ymin", "xmax", "ymax")
    corners = [float(read_field(f"bndbox/{key}").replace(",", ".")) for key in keys]
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    name = normalize_class_name(read_field("name"))
    return Region(name, corners, DIFFICULT if is_difficult else OBJECT)
