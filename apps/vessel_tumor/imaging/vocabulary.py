"""The words in series descriptions and file names, as vendors and radiographers write them in many languages."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache


def _pattern(*spellings: str) -> re.Pattern[str]:
    """Compile a pattern that matches whole words of a text from `_normalise`. A space in a spelling is optional."""
    return re.compile(rf"(?<![a-z])(?:{'|'.join(spellings).replace(' ', ' ?')})(?![a-z])")


USUAL_SEQUENCES = ("t1", "t1c", "t2", "flair", "tof")
LOCALISER = "a localiser"
PROJECTION = "a projection"
SUBTRACTION = "a subtraction"
DIFFUSION = "a diffusion image"
PERFUSION = "a perfusion, functional or dynamic series"
MAP = "a computed map"
PHASE = "a phase image"
FAT = "a fat or opposed-phase image"
SUSCEPTIBILITY = "a T2* or susceptibility image"
PHASE_CONTRAST = "a phase-contrast angiogram"
CONTRAST_ANGIOGRAM = "a contrast-enhanced angiogram"
BALANCED = "a balanced steady-state image, such as CISS or FIESTA"
INVERSION = "one inversion of an MP2RAGE"
PROTON_DENSITY = "a proton-density image"
STIR = "a STIR image"
CAPTURE = "a screen capture"

_OTHER_KINDS = {
    LOCALISER: _pattern(
        r"lo[ck]ali[sz]\w*|loc|\w*scout|survey|surview|smart brain|reperage|centrage|uebersicht|ubersicht|pilot",
        r"3 pl(?:ane?s?)?|tri (?:plane|pilot)|locator|cal|calib\w*|ref scan|posdisp",
    ),
    PROJECTION: _pattern(r"[a-z]?mips?|minip|mnip|pjn|proje[ck]\w*|proyecc\w*|vrt|tumble|collapse|^col"),
    CAPTURE: _pattern(r"screen (?:save|shot|capture)|key images?|phoenix\w*"),
    SUBTRACTION: _pattern(r"sub|subs|subtr\w*|soustr\w*|sustra\w*|substr\w*|sottr\w*|resta"),
    DIFFUSION: _pattern(
        r"[a-z]?(?:dwi|adc|dti)|dw|dki|diff?(?:us\w*)?|tracew?|resolve|tensor|b (?:0|[5-9]00|[1-3][05]00)"
    ),
    PERFUSION: _pattern(r"perf\w*|pwi|dsc|dce|p?c?asl|r?(?:el)?cb[fv]|mtt|ttp|f mri|d[yi]n|d[yi]nami\w*|cine"),
    MAP: _pattern(r"(?:field|b [01])?map(?:s|ping|a)?|karte|carto\w*|relaxo\w*|qsm|rho|ratio"),
    INVERSION: _pattern(r"inv [12]"),
    PHASE: _pattern(r"pha|(?<!\bin\s)phase(?! contrast)(?: images)?$"),
    FAT: _pattern(r"(?:dixon|ideal|flex)\b.* (?:f|fat|opp?)$|^fat(?! sat| sup)|opp(?:osed)? phase|out (?:of )?phase"),
    SUSCEPTIBILITY: _pattern(
        r"t2 (?:star|stern|etoile|estrella)w?|[a-z]?swi[a-z]?|[a-z]?swan|veno? bold|sus[cz]ep\w*|ha?emo|hemosid\w*",
        r"merge|medic|mffe|fsbb|bsi",
    ),
    "a venogram": _pattern(r"mrv|[a-z]?veno\w*|venous|venen|veineu\w*|(?:ph|f)lebo\w*"),
    PHASE_CONTRAST: _pattern(r"[a-z]?pca|pc|pha?se[n]? [ck]ontrast|contraste de (?:ph|f)ase|venc|q flow|velocity"),
    CONTRAST_ANGIOGRAM: _pattern(r"ce (?:mra|angio\w*|arm)|twist|tricks|4 d trak|care bolus|test bolus"),
    BALANCED: _pattern(r"ciss|fiesta|tru(?:e)? fi(?:sp)?|b (?:ffe|tfe)|b?ssfp|balanced|basg|cosmic"),
    STIR: _pattern(r"stir"),
    "a double or phase-sensitive inversion recovery": _pattern(r"dir|psir|fgatir|wmn"),
    "a functional series": _pattern(r"bold"),
    "a spectrum": _pattern(r"mrs|svs|csi|spe[ck]tro\w*"),
}
_WEIGHTINGS = {
    "t1": _pattern(r"t1"),
    "t2": _pattern(r"t2"),
    "flair": _pattern(r"flair|fla|t2 f|dark fl(?:uid)?|da fl|fluid att\w*"),
    "tirm": _pattern(r"tirm"),
    "pd": _pattern(r"[a-z]?pdw?|dp|proton\w*"),
    "tof": _pattern(r"tof|time of flight|temps de vol|(?:tiempo de vuelo|tempo d[ie] vol?o)|motsa|inflow|3 di"),
    "angiogram": _pattern(r"mra|angio\w*|arm|willis|cow|polygone?|poligono"),
    # Sequences that are T1-weighted unless the description says otherwise.
    "t1 technique": _pattern(r"(?:me)?mp (?:2 )?rage|bravo|f?spgr|tfe|tfl|vibe|lava|thrive|mpr ns"),
    "gradient echo": _pattern(r"gre?|ffe|fl [23] d|flash|mpgr|eg|fe|grad\w*"),
}

_AGENT = (
    r"(?:[ck]ontrast\w*|contr|cont|con|gd|gad\w*|gdt|km|kl|ks|mdc|mc|cm|ce|c|cte|ctr|civ|iv|pdc|inj\w*|dota\w*|magnevist"
    r"|gbca|multihance|prohance|omniscan|clariscan|elucirem|vueway|enh\w*|контраст\w*|ку)"
)
_WITHOUT = r"(?:without|w o|wo|no|non|pre|prae?|before|ohne|vor|sans|avant|sin|sem|antes|senza|zonder|voor"
_WITHOUT += r"|u[td][ae]n|ss|ilman|bez|przed|без|до)"
_PLAIN = _pattern(
    rf"{_WITHOUT}(?: (?:de|del|do|di|mezzo di|medio de|produit de))? {_AGENT}(?: {_AGENT})*",
    r"[so] (?:km|mdc|gd|gado|[ck]ontrast\w*)|(?:km|gd|gado) neg|minus c",
    r"pre|prae?|nati[vf]\w*|plain|blanco|basale?|simple|un enhanced|without|wo|sans|kontrastsiz|t1 n",
    r"平扫|単純|натив\w*",
)
_ENHANCED = _pattern(
    # Alone, MC may be motion correction.
    _AGENT.replace("|mc|", "|"),
    rf"(?:post|pos|p|w|with|mit|nach|avec|apres|con|com|dopo|met|na|med) {_AGENT}",
    r"post|pos|pg|m km|med k|plus$|with$|增强|造影",
)
# What else "pre" and "post" may refer to.
NOT_AN_INJECTION = (
    r"(?:op|oper[a-z]*|surg[a-z]*|chir[a-z]*|cirur[a-z]*|quir[a-z]*|c?rt|rtx|radi[a-z]*|treat[a-z]*|th?erap[a-z]*|tx"
    r"|chemo[a-z]*|biop[a-z]*|rese[ck][a-z]*|proc[a-z]*|scan|sat|fossa|trauma[a-z]*|ictal|embol[a-z]*|coil[a-z]*"
    r"|[a-z]+(?:otomy|ectomy|ostomy)|interven[a-z]*|ablat[a-z]*|litt|shunt|implant[a-z]*|irrad[a-z]*|rct|rctx|xrt|tmz"
    r"|temozolomide|avastin|bev[a-z]*|stroke|infarct[a-z]*"
    r"|srs|gamma|gk|mortem|partum|natal|norm[a-z]*|n4|bias|reg|registration|bet|baseline)"
)
# Phrases whose words would otherwise read as contrast, or as another kind of image.
_BESIDE_THE_POINT = _pattern(
    rf"(?:pre|post?|prae?) {NOT_AN_INJECTION}",
    r"(?:without|wo|sans|con) (?:fs|fat\w*|sat\w*|sup\w*|spir|spair)",
    r"foss?[ae] post|ac pc|ca cp|\d+ cm|cont d",
)

_HEAD = _pattern(
    r"brain\w*|head\w*|skull|cr?ani\w*|intra crani\w*|crane\w*|cere[bv]\w*|cerv(?:eau|ello)|ence(?:ph|f)al\w*|kopf",
    r"scha?e?del|(?:ge)?hirn\w*|tete|cabeza|cabeca|testa|hersen\w*|hoofd|willis|cow",
)
_PART_OF_HEAD = _pattern(
    r"orbit\w*|pituit\w*|h[yi]po(?:ph|f)[yi]s\w*|sella\w*|iacs?|iams?|cai|khbw|tmj|atm|h[iy]pp?o[ck]amp\w*",
)
_ELSEWHERE = _pattern(
    r"[ctl]{0,2}s?spine|spinal|[hbl]ws|\w*wirbel\w*|rachi\w*|colu(?:mn|n)a|colonn[ae]|[ctl]wk|cervi[ck]\w*|lumb\w*",
    r"lomb\w*|thora\w*|tora[xc]\w*|sacr\w*|neck|hals\w*|cou|cuello|collo|pescoco|[ck]aroti\w*|tsa|plexus",
    r"knee|knie\w*|genou|rodilla|ginocchio|joelho|shoulder|schulter|epaule|hombro|spalla|ombro|schouder",
    r"hips?|hue?fte|hanche|cadera|anca|quadril|heup|ankle|sprunggelenk|cheville|tobillo|caviglia|tornozelo|enkel",
    r"foot|fuss|pied|wrist|hand|handgelenk|poignet|elbow|ell?e?n?bo+g\w*|coude|thigh|leg|femur|extremity",
    r"abd\w*|liver|leber|foie|higado|fegato|figado|lever|kidney|renal|pan[ck]rea\w*|pelvi\w*|becken|bassin|bekken",
    r"prostat?a?\w*|re[ck]t(?:um|o)|uterus|breast|mamma\w*|mama|sein|heart|herz|coeur|[ck]ardi\w*|chest|aort\w*",
    r"whole body|fo?etal",
)

# How an image was acquired or processed. Such words say nothing of whose it is.
_TECHNICAL = re.compile(
    r"ax|axi?a?le?|tra|trans\w*|sag|sagitt?\w*|cor|coronal\w*|obl|[23]d|[tf]?se|frfse|f?spgr|ir|fs|fat|sat|fatsat|spir"
    r"|spair|space|spc|cube|vista|view|brainview|propeller|prop|blade|multivane|mv|sense|clear|cs|wip|shc|iso|hr|mrhr"
    r"|hires|nd|mpr|ns|dis[23]d|e\d|\d+mm|mm|thin|nav|navi|neuronav|stealth|brain|head|mri?|weighted|[a-z]|eq|tilt"
    r"|bias|n4|n4itk|reg|coreg|registered|resampled|resliced|warped|bet|hdbet|ss|skull|(?:skull|un)?stripped|defaced"
    r"|norm|normali[sz]ed|corr|corrected|denoised|crop|cropped|reoriented|mni|sri|ras|lps"
)

# Words that are often written with no gap around them.
_GLUED = re.compile(
    r"(?<![a-z])((?:[sedrcv]|ax|sag|cor|tra|obl|t?se|fse|ce|gd|gad|pre|post)??)(t[12])(?:w(?!o|ith|at)i?)?(?=\D|[23]d|$)"
)


def _normalise(description: str) -> str:
    """Return lower-case words without accents, one space apart, with the signs that carry meaning spelled out."""
    text = "".join(sign for sign in unicodedata.normalize("NFKD", description) if not unicodedata.combining(sign))
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|T[12])", " ", text).casefold()
    for pattern, replacement in (
        (r"^sub-[a-z0-9]+_", ""),
        (r"\([\d/]+\)\s*-\s*\([\d/]+\)", " sub "),
        (r"(t2w?|flair)\s?\*", " t2 star "),
        (r"(?<![a-z])w(?:ith)?\s?(?:/|&|and|-|_)?\s?(?:w/?o|without)(?![a-z])", " pre post "),
        (r"(?<![a-z])(?:c|ce|km|gd)-(?![a-z0-9])|[\s_(]-(?:c|km|gd)(?![a-z])|(?<![a-z])s/c(?![a-z])", " minus c "),
        (r"(?<![a-z])w[/_]o(?![a-z])", " wo "),
        (r"\+\W*$", " plus"),
        (r"\+[\s_]?k(?![a-z])", " km "),
        (r"(flair|mprage|f?spgr|bravo|tof(?![a-z]{3})|(?<![a-z])fs(?=gd|gad|km|post|pre|ce?\b))", r" \1 "),
    ):
        text = re.sub(pattern, replacement, text)
    text = _GLUED.sub(r" \1 \2 ", text)
    return " ".join(re.findall(r"(?<![a-z])t[12](?!\d)|[a-z]+|\d+|[^\W\da-z_]+", text))


@dataclass(frozen=True)
class Wording:
    """What a description's words say of an image's kind, weighting, contrast agent and body part."""

    # What it is, if that is none of the tasks' sequences.
    other_kind: str | None
    weightings: frozenset[str]
    with_contrast: bool
    without_contrast: bool
    head: bool
    part_of_head: bool
    elsewhere: bool


@lru_cache(maxsize=1024)
def wording_of(description: str) -> Wording:
    """Parse a series description or a file name for what it says of the image."""
    spaced = _normalise(description[:256])
    text = " ".join(_BESIDE_THE_POINT.sub(" ", spaced).split())
    rest, plain = _PLAIN.subn(" ", text)
    return Wording(
        other_kind=next((kind for kind, pattern in _OTHER_KINDS.items() if pattern.search(text)), None),
        weightings=frozenset(name for name, pattern in _WEIGHTINGS.items() if pattern.search(spaced)),
        with_contrast=bool(_ENHANCED.search(rest)),
        without_contrast=bool(plain),
        head=bool(_HEAD.search(text)),
        part_of_head=bool(_PART_OF_HEAD.search(text)),
        elsewhere=bool(_ELSEWHERE.search(text)),
    )


def is_technical(word: str) -> bool:
    """Return whether one lower-case word says how an image was acquired or processed, or which kind it is."""
    if _TECHNICAL.fullmatch(word):
        return True
    # C3 and con12 are names.
    if re.fullmatch(r"[a-z]+\d+", word) and word not in ("t1", "t2"):
        return False
    wording = wording_of(word)
    return bool(wording.weightings or wording.with_contrast or wording.without_contrast)


def weighting_of(
    said: frozenset[str], timed: str | None = None, *, inverted: bool = False, gradient_echo: bool = False
) -> str | None:
    """Return the sequence, or the other kind of image, that a description's weightings add up to.

    The header settles what words leave open: `timed` is the weighting that its timing suggests, and `inverted`
    whether it gives an inversion time.
    """
    if "tof" in said or ("angiogram" in said and not said & {"t1", "t2", "flair"}):
        return "tof"
    if {"t1", "t2"} <= said:
        return None
    if "t1" in said:
        return "t1"
    if "flair" in said:
        # A FLAIR with a short inversion time is T1 FLAIR.
        return "t1" if timed == "t1" and inverted and "t2" not in said else "flair"
    if "tirm" in said:
        return timed if inverted else "flair"
    if "pd" in said:
        # Both echoes of a dual-echo series share one description.
        return "t2" if timed == "t2" else PROTON_DENSITY
    if "t2" in said:
        if "gradient echo" in said or (gradient_echo and timed != "t1"):
            return SUSCEPTIBILITY
        return "flair" if timed == "flair" else "t2"
    return "t1" if "t1 technique" in said else None
