"""What a column's name says: its role, its technology, and whose reading it is."""

import dataclasses
import functools
import re

TECHNOLOGIES = {
    "NR": "nr 5g ss ssb csi nsa endc",
    "LTE": "lte 4g eutra eutran emtc nbiot catm",
    "UMTS": "umts wcdma 3g utran hspa hsdpa hsupa hspap tdscdma",
    "GSM": "gsm 2g edge gprs geran",
    "CDMA": "cdma evdo 1xrtt",
    "Wi-Fi": "wifi wlan",
    "Bluetooth": "bluetooth ble bt",
    "LoRa": "lora lorawan",
}
CELLULAR = ("NR", "LTE", "UMTS", "GSM", "CDMA")

# A name takes the first role of which it has a phrase (words joined by +). A phrase that ends in * allows unknown
# words beside it, as in "RSRP Vodafone". The others do not, so "battery level" is no level.
_ROLES = {
    "eci": "long+cell* eci* nci* ecgi* ncgi* cgi* raw+cell* global+cell*",
    "latitude": "latitude* lattitude* latitud* lat*",
    "longitude": "longitude* longtitude* longitud* lon* lng* long*",
    "rsrp": "rsrp* brsrp* rs+power*",
    "rscp": "rscp*",
    "rsrq": "rsrq* ecno* ecio* qual*",
    "snr": "snr* sinr* snir* cinr* rssnr*",
    "asu": "asu*",
    "rxlev": "lev*",
    "rssi": "rssi* rss*",
    "loss": "path+loss* path+gain* pathloss* loss pl attenuation",
    "pci": "pci* pcid* physical+cell* physical+layer* phy+cell* phys+cell* psc* sc pn scrambling* scr+code* bsic*",
    "arfcn": "earfcn* uarfcn* arfcn* bcch*",
    "channel": "channel chan ch",
    "band": "band frequency+band freq+band",
    "frequency": "frequency freq mhz ghz carrier+frequency center+frequency centre+frequency center+freq",
    "ssid": "ssid* essid*",
    "gateway": "gateway+id* gateway gateway+address gateway+eui hotspot",
    "mac": "bssid* mac mac+address source+address address",
    "name": "cell+name",
    "cell id": "cell+id* cid* lcid ci",
    "cell": "cell radio+cell best+server",
    "sender": "transmitter tx from sender beacon minor anchor ap access+point bs station base+station receiver+id",
    "sector": "sector",
    "site": "site enb enodeb nodeb gnb gnodeb xnb bts rnc tower major",
    "node": "node node+address",
    "area": "lac tac",
    "operator": "operator* plmn* mcc+mnc* mno isp spn hni provider service+provider network+provider carrier "
    "carrier+name network+name network+id network+code mobile+network operador operateur operatore betreiber",
    "mcc": "mcc*",
    "mnc": "mnc*",
    "dbm": "dbm* dbw dbfs signal strength level power db",
    "state": "state* status* service*",
    "technology": "technology* tech* rat act radio* network* net* type* mode* system*",
    "floor": "floor floor+level storey story lvl etage",
    "building": "building bldg",
    "device": "device device+model device+serial dev phone phone+model handset imei ue",
    "scan": "scan fingerprint sample group+number",
    "walk": "walk run session trip route drive",
    "time": "time* timestamp* ts date* datetime* first+seen measured+at",
    "hop start": "hop+start",
    "hop limit": "hop+limit",
    "x": "x easting east utm+x",
    "y": "y northing north utm+y",
    "other": "altitude* alt* elevation* height* noise* nf threshold* temperature* mag* magnetic* speed* heading* yaw* "
    "gain* accuracy* distance* bearing*",
}
LEVELS = ("rsrp", "rscp", "rxlev", "dbm", "rssi", "asu")  # in order of preference, in a cellular log
OTHER_MEASURES = ("loss", "snr", "rsrq")
IDS = ("pci", "cell id", "cell", "name", "eci", "mac", "gateway", "sender", "site", "node", "sector", "area", "ssid")
CELLULAR_ROLES = frozenset(["pci", "eci", "cell id", "mcc", "arfcn", "area", "sector"])
CARRIERS = ("arfcn", "channel", "frequency", "band")

_NEIGHBOUR = "neighbor neighbour neighbors neighbours nbr neigh nb nrx detected listed monitored other scell secondary"
_FILLER = (  # words that do not change what a name means
    "id serving pcell primary connected first all rx received receiver measured current value avg average mean median "
    "gps pos position coord coordinate deg degrees decimal m meters metres px pixel pixels "
    "dl downlink home of the ue in"
)
_LABEL_FILLER = frozenset(["no", "number", "code", "name", "index", "indicator"])  # "floor number" is the floor
_SOURCES = frozenset(["cell", "gateway", "ap", "beacon"])  # "gateway RSSI" is plain RSSI
_LEVEL_FILLER = _SOURCES | {"dbm", "db", "signal", "strength", "level", "power"}
_SYNONYMS = {"identity": "id", "identification": "id", "identifier": "id", "addr": "address", "num": "number"}
_SYNONYMS |= {"second": "secondary", "scc": "scell", "pcc": "pcell", "recv": "received", "pwr": "power"}
_SYNONYMS |= {"gw": "gateway", "gtw": "gateway", "gateways": "gateway", "ids": "id"}
_PHRASES = [
    (role, frozenset(phrase.rstrip("*").split("+")), phrase.endswith("*"))
    for role, phrases in _ROLES.items()
    for phrase in phrases.split()
]
_TECHNOLOGY_OF = {word: name for name, words in TECHNOLOGIES.items() for word in words.split()}
_NEIGHBOURS, _FILLERS = frozenset(_NEIGHBOUR.split()), frozenset(_FILLER.split())
_VOCABULARY = frozenset().union(
    *(words for _, words, _ in _PHRASES),
    _LABEL_FILLER,
    _TECHNOLOGY_OF,
    _NEIGHBOURS,
    _FILLERS,
    _SYNONYMS,
    ["n", "max", "min", "hex", "sim", "sub", "full"],
)
_UNMISTAKABLE = re.compile("(rsrp|rssi|rscp|rsrq|sinr|latitude|longitude|bssid|earfcn)")


@dataclasses.dataclass(frozen=True)
class Name:
    """One column. Those of one `group` belong to one reading of a wide row."""

    column: str
    role: str | None
    technology: str = ""
    neighbour: bool = False
    numbers: tuple[int, ...] = ()
    rest: frozenset[str] = frozenset()  # the words that are not understood

    @property
    def group(self) -> tuple[bool, tuple[int, ...], frozenset[str]]:
        return self.neighbour, self.numbers, self.rest

    @property
    def plain(self) -> bool:
        """Whether the name says no more than its role and technology."""
        return not any(self.group)


PLAIN = Name("", None).group


def words_of(text: str) -> list[str]:
    """The words of a name, whatever its letter case, and though they run together.

    >>> words_of("NRxLev1"), words_of("RAWCELLID"), words_of("RSRP (5G NR)"), words_of("platform")
    (['nrx', 'lev', '1'], ['raw', 'cell', 'id'], ['rsrp', '5g', 'nr'], ['platform'])
    """
    text = re.sub(r"wi-fi|2[.,]4g(?![a-z])", " wifi ", text[:200].casefold())  # "2.4G" is Wi-Fi's band, not 4G
    tokens = re.findall(r"(?<!\d)[2-5]g(?:(?=nr)|(?![a-z]))|\d{1,9}|[^\W\d_]+", text)
    words = [word for token in tokens for word in _segments(token) or filter(None, _UNMISTAKABLE.split(token))]
    return [_SYNONYMS.get(word, word) for word in words]


@functools.lru_cache(maxsize=1 << 16)
def _segments(token: str) -> tuple[str, ...] | None:
    """The fewest known words that spell `token`."""
    if token in _VOCABULARY:
        return (token,)
    cuts = [cut for cut in range(min(len(token) - 1, 14), 0, -1) if token[:cut] in _VOCABULARY]
    return min(((token[:cut], *tail) for cut in cuts if (tail := _segments(token[cut:]))), key=len, default=None)


@functools.lru_cache(maxsize=1 << 16)
def name_of(column: str) -> Name:
    """Read a column's name.

    >>> name = name_of("Physical cell identity (LTE detected) - 2")
    >>> name.role, name.technology, name.neighbour, name.numbers
    ('pci', 'LTE', True, (2,))
    >>> [name_of(column).role for column in ("Serving RSRP", "rx long", "battery level", "MAC DL throughput")]
    ['rsrp', 'longitude', None, None]
    """
    ordered = words_of(column)
    numbers = tuple(int(word) for word in ordered if word.isdecimal())
    words = {word for word in ordered if not word.isdecimal()}
    technologies = {_TECHNOLOGY_OF[word] for word in words & _TECHNOLOGY_OF.keys()}
    neighbour = bool(words & _NEIGHBOURS or ("n" in words and numbers and max(numbers) <= 32))
    said = words - _TECHNOLOGY_OF.keys() - _NEIGHBOURS - {"n"}
    if len(technologies) > 1 and not said:
        return Name(column, "technology")  # such as "lte/nr"
    for role, phrase, tolerant in _PHRASES:
        if phrase <= said:
            rest = said - phrase - _FILLERS - (_LEVEL_FILLER if role in (*LEVELS, *OTHER_MEASURES) else set())
            rest -= {word for other, more, _ in _PHRASES if other == role for word in more}
            rest -= _SOURCES if role in (*IDS, *CARRIERS) else set()
            rest -= _LABEL_FILLER if role in (*IDS, *CARRIERS, "floor", "building", "device", "scan", "walk") else set()
            if tolerant or not rest:
                rest |= words & {"scell", "secondary", "csi"}  # "SCell 1" is not "neighbour 1"
                technology = technologies.pop() if len(technologies) == 1 else ""
                return Name(column, role, technology, neighbour, numbers, frozenset(rest))
    if said == {"id"} and numbers:  # that of a wide row's reading
        return Name(column, "sender", "", neighbour, numbers)
    return Name(column, None, "", neighbour, numbers, frozenset(said))


def is_known(cell: str) -> bool:
    """Whether a cell could be the name of a position, a level or a transmitter."""
    roles = ("latitude", "longitude", "x", "y", "floor", "time", *LEVELS, *OTHER_MEASURES, *IDS)
    return any(map(str.isalpha, cell)) and name_of(cell).role in roles


def technology_of(text: str) -> str:
    """The technology that a text names, or "". Of two it is the older, as LTE is the anchor of NR in EN-DC.

    >>> [technology_of(text) for text in ("HSPA+", "GSM900", "5GNR", "E-UTRAN", "LTE+NR", "802.11ac", "Mobile")]
    ['UMTS', 'GSM', 'NR', 'LTE', 'LTE', 'Wi-Fi', '']
    """
    text = re.sub(r"\b(e|nb|cat|td|en|wi)-", r"\1", text.casefold()).replace("802.11", "wifi ")
    named = {_TECHNOLOGY_OF.get(word) for word in words_of(text)}
    return next((name for name in reversed(TECHNOLOGIES) if name in named), "")
