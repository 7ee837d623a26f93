"""Has a model write one branch, or repair its parent."""

from collections.abc import Sequence

from kerneltui.build.languages import language_of
from kerneltui.llm.interface import Reply
from kerneltui.llm.parsing.edits import EditError
from kerneltui.llm.parsing.replies import parse_candidate, parse_change
from kerneltui.policy.repeats import is_rewrite
from kerneltui.policy.unapplied import unapplied_verdict, written_from
from kerneltui.records import events as ev
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import ModelSpec
from kerneltui.records.session import Branch
from kerneltui.records.verdict import Verdict
from kerneltui.search.journal import Journal
from kerneltui.search.prompts.prompting import Prompter
from kerneltui.search.requests import ModelRequests


async def write_branch(journal: Journal, requests: ModelRequests, prompter: Prompter, branch: Branch) -> None:
    """Afterwards the branch has a source, or a verdict that rejects the reply, or neither if no request may start."""
    file, session = journal.file, journal.session
    base = written_from(session, branch)
    seed = await prompter.candidate(base.source) if base and base.source else None
    first_version = branch.kind == "write" or bool(base and base.idea != branch.idea)

    async def digest(spec: ModelSpec, reply: Reply) -> Sequence[ev.Event]:
        try:
            if seed:
                kernel_file = language_of(seed, session.config.target).kernel_file
                candidate = parse_change(reply.text, seed, kernel_file, reply.cut_off)
            else:
                candidate = parse_candidate(reply.text)
        except EditError as error:
            return [ev.BranchJudged(branch.id, unapplied_verdict(str(error)))]
        rewrite = bool(seed and first_version and is_rewrite(candidate.kernel, seed.kernel))
        return [ev.BranchWritten(branch.id, await file.put_candidate(candidate), rewrite)]

    def refuse(why: str) -> Sequence[ev.Event]:
        return [ev.BranchJudged(branch.id, Verdict("rejected", f"no usable reply: {why}"))]

    prompt = await prompter.code(branch)
    await requests.ask(lambda: writer_of(session.config, branch), prompt, branch.id, digest, refuse)


def writer_of(config: SearchConfig, branch: Branch) -> ModelSpec:
    """The model that the branch was given to, or the first writer if the search no longer has that one."""
    return next((writer for writer in config.writers if writer.name == branch.model), config.writers[0])
