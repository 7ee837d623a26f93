"""Fills in the prompts. A file in the user's prompts folder replaces the shipped one of its name."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jinja2
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.build.directives import bake
from kerneltui.build.languages import TRITON, search_language
from kerneltui.build.languages.interface import Language
from kerneltui.hardware.targets import TARGETS
from kerneltui.llm.parsing.edits import MAX_EDITS
from kerneltui.llm.parsing.markdown import after_thinking
from kerneltui.policy.diagnosis import diagnose, memory_bound, reachable_ms
from kerneltui.policy.history import clip, history, sweep, untuned
from kerneltui.policy.siblings import in_brief, slow_tries
from kerneltui.policy.unapplied import is_unapplied, written_from
from kerneltui.problem.ranges import judged_ranges
from kerneltui.problem.source import shown_files
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.events import CATEGORIES, Source
from kerneltui.records.models import Prompt, Task
from kerneltui.records.problem import TensorInfo
from kerneltui.records.report import bytes_words, sizes_words
from kerneltui.records.session import Branch, Session
from kerneltui.search.prompts import donors, menu, reference_choice
from kerneltui.store.file import SessionFile
from kerneltui.text import read_source

SHIPPED = Path(__file__).parent
EXAMPLE_CHARACTERS = 16_000  # a longer kernel of a similar problem is shown by its idea alone
_TENSORS_AT_AN_END = 20
LINEAGE = 12  # steps of a seed's line that are named
WARNINGS = 3
REPLY_CHARACTERS = 100_000  # shown of a reply whose edits did not apply
_WARNING = re.compile(r"\bwarning\b|Potential Performance Loss")


class Prompter:
    def __init__(self, file: SessionFile, session: Session) -> None:
        self._file, self._session, self._system = file, session, dict[str, str]()
        self._loader = jinja2.FunctionLoader(_read_prompt)
        self._templates = jinja2.Environment(
            loader=self._loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        self._templates.filters |= {"fenced": _fenced, "figure": "{:.4g}".format, "clip": clip}
        self._templates.filters |= {"sizes": sizes_words, "bytes": bytes_words, "abridged": _abridged}

    async def ideas(self, seed: str | None, count: int, place: int) -> Prompt:
        session = self._session
        assert session.baseline
        this_round = [session.ideas[key] for key in session.rounds[-1].ideas]
        sm, traits = self._kind_of_work()
        language = self._language(session.branches.get(seed or ""))
        menu_file = "triton_menu.toml" if language is TRITON else "menu.toml"
        techniques = menu.parse_menu(self._loader.get_source(self._templates, menu_file)[0])
        user = self._render(
            "ideas.md",
            language,
            seed=await self._shown(seed),
            count=count,
            history=[] if session.config.independent else history(session),
            slow=[] if session.config.independent else [await self._slow(b) for b in slow_tries(session, seed)],
            taken=[idea for idea in this_round if idea.origin == "model"],
            stages=donors.offered(session, seed),
            hints=[
                idea.title for idea in this_round if idea.origin == "operator" and not idea.branches and not idea.pruned
            ],
            categories=CATEGORIES,
            neglected=menu.neglected(session, place, count),
            menu=menu.draw(techniques, session.baseline, traits, f"{session.id} {len(session.rounds)} {seed}"),
        )
        references = self._references(language, reference_choice.for_ideas(sm, traits))
        return Prompt("ideas", await self._system_prompt(language), references + user)

    async def code(self, branch: Branch) -> Prompt:
        """The prompt that writes a branch, or that repairs its parent."""
        idea = self._session.ideas[branch.idea]
        base = written_from(self._session, branch)
        shown = [base, *(self._session.branches[donor] for donor in donors.named(self._session, idea))]
        texts = [await self._file.text(one.source.kernel or one.source.model) for one in shown if one and one.source]
        text = "\n".join([idea.title, idea.rationale, *texts])
        names = reference_choice.for_code(*self._kind_of_work(), text, planned=bool(idea.rationale))
        task: Task = "repair" if branch.kind == "repair" else "write"
        language = self._language(base)
        user = self._references(language, names) + await self._task(branch, language)
        return Prompt(task, await self._system_prompt(language), user)

    def _language(self, seed: Branch | None) -> Language:
        """A seed's children stay in its language, unless the search was given one."""
        config = self._session.config
        return (
            TRITON if not config.language and seed and seed.source and seed.source.triton else search_language(config)
        )

    async def _task(self, branch: Branch, language: Language) -> str:
        session, idea = self._session, self._session.ideas[branch.idea]
        attempts = [b for b in idea.branches if session.branches[b].kind == "write"]
        base, parent = written_from(session, branch), session.branches.get(branch.parent or "")
        values: dict[str, object] = {
            "idea": idea,
            "seed": await self._shown(base.id if base else None),
            "donors": [await self._shown(donor) for donor in donors.named(session, idea)],
        }
        if branch.kind == "repair" and parent and is_unapplied(parent):
            return self._render("unapplied.md", language, **await self._unapplied(parent), **values)
        if branch.kind == "repair":
            earlier = [b for b in session.lineage(branch.id)[:-2] if b.idea == idea.id and b.verdict]
            failures = [b.verdict.reason for b in earlier[-3:] if b.verdict and b.verdict.outcome != "correct"]
            return self._render("repair.md", language, earlier=failures, **values)
        return self._render(
            "write.md", language, attempt=attempts.index(branch.id) + 1, attempts=len(attempts), **values
        )

    def _kind_of_work(self) -> tuple[int, set[str]]:
        baseline = self._session.baseline
        assert baseline
        return menu.sm_number(baseline.device.arch), menu.traits(self._session.problem, baseline)

    def _references(self, language: Language, names: list[str]) -> str:
        """They open the task and not the system prompt, which so stays the same. PTX is of use only in CUDA."""
        if language.name != "cuda":
            names = [name for name in names if name == "convolution"]
        return (
            self._render("references.md", language, names=names, exact=names != ["convolution"]) + "\n" if names else ""
        )

    async def _slow(self, branch: Branch) -> str:
        title, warnings = self._session.ideas[branch.idea].title, await self._warnings(untuned(self._session, branch))
        return ". ".join([f"@{branch.id}, {clip(title, 120)}: {in_brief(self._session, branch)}", *warnings[:1]])

    async def _unapplied(self, branch: Branch) -> dict[str, object]:
        answered = self._session.requests[branch.request or ""].answered
        assert answered and branch.verdict
        reply = after_thinking(await self._file.text(answered.reply)) or ""
        cut = "\n[the rest is not shown]" * (len(reply) > REPLY_CHARACTERS)
        return {"reply": reply[:REPLY_CHARACTERS] + cut, "why": f"The verdict: {branch.verdict.reason}"}

    async def _system_prompt(self, language: Language) -> str:
        """The same for every request of a session, so that endpoints can cache it."""
        if language.name not in self._system:
            bank = self._session.bank
            examples = [(entry, await self.candidate(entry.source)) for entry in (bank.similar if bank else ())]
            self._system[language.name] = self._render(
                "system.md", language, examples=examples, example_characters=EXAMPLE_CHARACTERS
            )
        return self._system[language.name]

    async def _shown(self, branch_id: str | None) -> dict[str, object] | None:
        session = self._session
        if not branch_id or not (source := session.branches[branch_id].source) or not session.baseline:
            return None
        branch = session.branches[branch_id]
        steps = dict.fromkeys(branch.idea for branch in session.lineage(branch_id))
        return {
            "id": branch_id,
            "candidate": await self.candidate(source),
            "diagnosis": diagnose(session.baseline, branch, session.strongest)
            + sweep(session, branch)
            + await self._warnings(branch),
            "line": [clip(session.ideas[idea].title, 120) for idea in steps][-LINEAGE:],
        }

    async def _warnings(self, branch: Branch) -> list[str]:
        """The compiler's. A failed build's reason has them already."""
        built = branch.build and not (branch.verdict and branch.verdict.outcome == "build_failed")
        log = await self._file.text(branch.build.log) if built and branch.build else ""
        lines = dict.fromkeys(clip(line, 300) for line in log.splitlines() if _WARNING.search(line))
        return [f"The compiler said: {line}" for line in lines][:WARNINGS]

    async def candidate(self, source: Source) -> Candidate:
        """As prompts show it, and so as edits find it: with its tuned values as the defaults."""
        candidate = await self._file.candidate(source)
        return Candidate(candidate.model, bake(candidate.kernel, candidate.tune))

    def _render(self, name: str, language: Language, **values: object) -> str:
        session, baseline = self._session, self._session.baseline
        assert baseline
        alone = session.config.independent
        best = session.branches[session.best].verdict if session.best and not alone else None
        values |= {
            "problem": replace(session.problem, files=shown_files(session.problem)),
            "baseline": baseline,
            "device": baseline.device,
            "sm": menu.sm_number(baseline.device.arch),
            "cuda": TARGETS[session.config.target].uses_card,
            "language": language.lexer,
            "language_label": language.label,
            "triton": language is TRITON,
            "kernel_file": language.kernel_file,
            "max_edits": MAX_EDITS,
            "memory_bound": memory_bound(baseline),
            "reachable_ms": reachable_ms(baseline),
            "timeout": session.config.timeout,
            "tune": session.config.tune,
            "frozen": session.config.frozen,
            "backward": session.config.backward,
            "ranges": judged_ranges(baseline),
            "strongest": session.strongest,
            "max_error": session.config.max_error,
            "round": 0 if alone else len(session.rounds) - 1,
            "rules": [rule.text for rule in session.rules.values()],
            "best_ms": best.timing.time_ms if best and best.timing else None,
            "compiled_ms": session.compiled.time_ms if session.compiled else None,
        }
        try:
            return self._templates.get_template(name).render(values).strip() + "\n"
        except (jinja2.TemplateError, TypeError, UnicodeError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(f"the prompt file {name}{line}: {error}. Mend or remove your copy of it") from None


def _read_prompt(name: str) -> tuple[str, str, Callable[[], bool]] | None:
    """As a Jinja loader gives it: the text, its file, and whether that is unchanged since."""
    for path in (paths.config_dir() / "prompts" / name, SHIPPED / name):
        if path.is_file():
            changed = path.stat().st_mtime_ns
            return read_source(path), str(path), partial(_unchanged, path, changed)
    return None


def _unchanged(path: Path, changed: int) -> bool:
    return path.is_file() and path.stat().st_mtime_ns == changed


def _abridged(tensors: Sequence[TensorInfo]) -> list[TensorInfo | str]:
    """Of a long list both ends, since a model's last weights and buffers are unlike those of its layers."""
    if (between := len(tensors) - 2 * _TENSORS_AT_AN_END) <= 0:
        return list(tensors)
    return [*tensors[:_TENSORS_AT_AN_END], f"{between} more", *tensors[-_TENSORS_AT_AN_END:]]


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"
