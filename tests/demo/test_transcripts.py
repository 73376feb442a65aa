"""Transcripts as coding agents write them."""

import json

import pytest

from limits_middleware import limits
from tests.support.demo import failure

ASK = {"query": "q", "token_budget": 10_000}


def said(role, *parts):
    return {"type": role, "uuid": "u", "message": {"role": role, "content": list(parts)}}


def text(words):
    return {"type": "text", "text": words}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


NESTED = [
    {"type": "file-history-snapshot", "messageId": "m", "snapshot": {}},
    {"type": "user", "message": {"role": "user", "content": "Run it"}},
    said(
        "assistant",
        {"type": "thinking", "thinking": "hm"},
        {"type": "tool_use", "name": "sh", "input": {"cmd": "ls"}},
    ),
    said("user", {"type": "tool_result", "tool_use_id": "t", "content": [text("a.py")]}),
    said("assistant", text("Done.")),
]
CALL = {"name": "sh", "arguments": '{"cmd": "ls"}'}
PAYLOADS = [
    {"type": "response_item", "payload": payload}
    for payload in (
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Run it"}]},
        {"type": "reasoning", "encrypted_content": "x"},
        {"type": "function_call", "call_id": "c", **CALL},
        {"type": "function_call_output", "call_id": "c", "output": "a.py"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Done."}],
        },
    )
]
CHAT = [
    {"role": "user", "content": "Run it"},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": "a.py"},
    {"role": "assistant", "content": "Done."},
]


@pytest.mark.parametrize("records", [NESTED, PAYLOADS, CHAT])
def test_they_compile_to_what_was_said(memory, records):
    content = memory.compile_transcript(**ASK, transcript=lines(*records, {"other": 1}))["context"][
        "content"
    ]
    expected = ["User: Run it", "Assistant: [calls sh: cmd=ls]", "Tool: a.py", "Assistant: Done."]
    assert content.split("\n\n") == [*expected, '{"other": 1}']


def test_nothing_that_was_said_is_lost(memory):
    edit = {"type": "tool_use", "name": "edit", "input": {"type": "replace", "text": "new"}}
    records = [
        said("assistant", {"type": "thinking", "thinking": "hm"}, text("cut \ud83d"), edit),
        said("user", {"type": "mcp_tool_result", "content": [text("found")]}),
        {"type": "result", "session_id": "s", "result": "final"},
    ]
    result = memory.compile_transcript(**ASK, transcript="Starting...\n" + lines(*records))
    assert result["context"]["content"].split("\n\n") == [
        "Starting...",
        "Assistant: cut \ufffd\n[calls edit: type=replace, text=new]",
        "Tool: found",
        "Result: final",
    ]


def test_odd_records_are_no_error(memory):
    deep = json.loads("[" * 500 + "]" * 500)
    odd = [
        {"message": {"content": value, "role": value}}
        for value in (5, {}, [None], deep, {"type": 1})
    ]
    image = said("user", {"type": "image", "source": {"data": "A" * 999}})
    result = memory.compile_transcript(**ASK, transcript=lines(*odd, [], image))
    assert result["context"]["content"].endswith("User: [image]")


def test_repeated_short_turns_and_the_last_turn_stay(memory):
    long = "Assistant: " + "q " * 200
    turns = [
        "User: yes",
        long,
        "User: yes",
        long,
        *(f"User: q {n}" for n in range(3000)),
        "User: bye",
    ]
    for chosen, budget, kept in ((turns[:4] + turns[-1:], 999, 2), (turns, 3, 0)):
        result = memory.compile_transcript(
            query="q", token_budget=budget, transcript="\n".join(chosen)
        )
        content = result["context"]["content"]
        assert (content.count("User: yes"), content.count("Assistant")) == (kept, kept // 2)
        assert content.endswith("User: bye")


def test_a_file_is_read_in_batches(open_memory, tmp_path):
    memory = open_memory(MAX_BATCH_EVENTS=7, MAX_TRANSCRIPT_BYTES=600)
    records = [said("user", text("x" * 999 if n == 11 else f"é{n}")) for n in range(30)]
    unfinished = lines(said("user", text("later")))
    (path := tmp_path / "root" / "log").write_text(
        lines(*records) + unfinished[:20], "utf-8-sig", newline="\r\n"
    )
    assert failure(memory.compile_transcript, **ASK, path="log") == (413, "MAX_TRANSCRIPT_BYTES")
    offset, turns, skipped = 0, [], []
    while offset is not None:
        result = memory.compile_transcript(**ASK, path="log", offset=offset)
        turns += filter(None, result["context"]["content"].split("\n\n"))
        offset, skipped = result["next_offset"], skipped + result["skipped"]
    assert turns == [f"User: é{n}" for n in range(30) if n != 11]
    assert ["MAX_TRANSCRIPT_BYTES" in line["reason"] for line in skipped] == [True]
    with path.open("a") as file:
        file.write(unfinished[20:])
    result = memory.compile_transcript(**ASK, path="log", offset=result["end_offset"])
    assert result["context"]["content"] == "User: later"
    assert failure(memory.compile_transcript, **ASK, path="log", offset=10**6)[0] == 422


def test_a_brief_reply_stays_near_its_budget_and_leads_to_the_rest(memory):
    transcript = "\n".join(f"User: turn {n} " + "word " * 30 for n in range(limits.MAX_FRAGMENTS))
    result = memory.compile_transcript(
        query="q", token_budget=500, transcript=transcript, brief=True
    )
    assert 1500 < len(json.dumps(result)) < 2500
    listed = memory.retrieve_source(handle=result["context"]["index_handle"])["text"]
    index, handle = listed.split()[:2]
    assert memory.retrieve_source(handle=handle)["text"].startswith(f"User: turn {index} ")
