import pytest

from tplocal.core.client.request_defaults import RequestDefaults
from tplocal.core.text.chat_request import ChatRequest


@pytest.mark.parametrize(
    ("launch", "fields", "expected"),
    [
        ("low", {}, "low"),
        ("none", {}, "none"),
        (None, {}, None),
        ("low", {"reasoning_effort": "high"}, "high"),
        ("low", {"template_variables": {"reasoning_effort": "high"}}, None),
        ("low", {"template_variables": {"enable_thinking": True}}, "low"),
        ("low", {"template_variables": {"enable_thinking": False}}, None),
        ("none", {"template_variables": {"thinking": True}}, None),
        ("low", {"thinking_budget": 100}, "low"),
        ("none", {"thinking_budget": 100}, None),
    ],
)
def test_the_launch_gives_the_effort_that_a_request_leaves_open(launch, fields, expected):
    request = ChatRequest([{"role": "user", "content": "Hello"}], **fields)
    assert RequestDefaults(reasoning_effort=launch).with_effort(request).reasoning_effort == expected
