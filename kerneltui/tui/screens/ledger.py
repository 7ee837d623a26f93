"""The ledger: what each model, category and source of ideas gave for what it cost."""

from kerneltui.export.ledger import Account, ledger
from kerneltui.records.session import Session
from kerneltui.records.strongest import so_far
from kerneltui.tui.lines import Line, paragraphs
from kerneltui.tui.screens.sheet import Sheet
from kerneltui.tui.views import figures, nodes, table
from kerneltui.tui.views.table import Column
from kerneltui.tui.widgets.pane import TextPane

METER = 12
COLUMNS = (
    Column("", 16, stretch=True), Column("judged", 6, right=True), Column("correct", 7, right=True),
    Column("", METER, optional=2), Column("faster", 6, right=True), Column("top gain", 8, right=True),
    Column("best", 6, right=True), Column("tokens", 6, right=True), Column("cost", 7, right=True),
)  # fmt: skip
HEADINGS = {"model": "By model", "category": "By category", "origin": "By whose idea"}
ORIGINS = {"model": "a model's", "operator": "the operator's", "bank": "the bank's"}
NOTE = "A gain is over the last correct ancestor. 'faster' beat that, or eager where there is none."


def ledger_sheet(session: Session) -> Sheet:
    groups = ledger(session)

    def lines(width: int, _height: int) -> list[Line]:
        rows: list[Line] = []
        for group, accounts in groups.items():
            titles = [[(HEADINGS[group], "best bold")], *([(column.title, "muted bold")] for column in COLUMNS[1:])]
            names = ORIGINS if group == "origin" else {"none": "no category"} if group == "category" else {}
            used = [account for account in accounts if account.judged or account.usage.tokens]
            cells = [_cells(names.get(account.name, account.name), account, nodes.lead(session)) for account in used]
            rows += [*(table.row(COLUMNS, row, width) for row in [titles, *cells]), []]
        return rows + paragraphs(
            f"'best' is against {nodes.against(session)}{so_far(session.strongest)}. {NOTE}", width, "muted"
        )

    return Sheet(TextPane("Ledger", lines), 104)


def _cells(name: str, account: Account, lead: float) -> list[Line]:
    usage, rate = account.usage, account.correct / (account.judged or 1)
    work = [
        [(str(account.judged), "")],
        [(f"{rate:.0%}", "")],
        figures.meter(rate, METER, "good"),
        [(str(account.improved), "")],
        figures.gain(account.best_gain) if account.best_gain else [],
        [(figures.percent(account.best_speedup / lead), "")] if account.best_speedup else [],
    ]
    return [
        [(name, "")],
        *(cell if account.judged else [] for cell in work),
        [(figures.tokens(usage), "")] if usage.tokens else [],
        [(figures.dollars(usage.cost_usd), "")] if usage.cost_usd is not None else [],
    ]
