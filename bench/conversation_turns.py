"""The conversation that conversation.py times: an agent renames a field in two files, with a subagent's help.

A small model loses its way in an open-ended task. So each reply is begun for it, and is cut at about the
length of a right one, in SmolLM2's tokens.
"""

from dataclasses import dataclass

CALL_FORMAT = '<tool_call>[{"name": "TOOL", "arguments": {"KEY": "VALUE"}}]</tool_call>'
SYSTEM_PROMPTS = {
    "agent": f"""You are a coding agent in a Python project. Call one tool at a time, like this:
{CALL_FORMAT}
The tools are list_files(path), read_file(path), run_tests(path), and start_subagent(task) for searches.
To change a file, write its name and then all of its new content in a code block. Keep its comments.""",
    "subagent": f"""You search a Python project and report briefly. Call grep(pattern) or read_file(path):
{CALL_FORMAT}""",
}

INVENTORY = '''from dataclasses import dataclass, field


@dataclass
class Item:
    name: str
    price: float
    qty: int = 0


@dataclass
class Inventory:
    """The items that a shop has in stock."""

    items: dict[str, Item] = field(default_factory=dict)

    def add(self, item: Item) -> None:
        if item.name in self.items:
            raise ValueError(f"{item.name} is already listed")
        self.items[item.name] = item

    def sell(self, name: str, count: int) -> float:
        """Takes the items out of stock, and returns their price."""
        item = self.items[name]
        if count > item.qty:
            raise ValueError(f"too few of {name} are left")
        item.qty -= count
        return count * item.price
'''

REPORT = '''from inventory import Inventory


def total_value(inventory: Inventory) -> float:
    """What the whole stock would sell for."""
    return sum(item.price * item.qty for item in inventory.items.values())


def low_stock(inventory: Inventory, limit: int = 5) -> list[str]:
    """The names of the items that should be ordered soon."""
    names = [item.name for item in inventory.items.values() if item.qty < limit]
    return sorted(names)
'''


@dataclass(frozen=True)
class Turn:
    agent: str
    message: str  # the user's, or a tool's result
    opening: str  # of the reply
    tokens: int  # that are generated after the opening
    is_edit: bool = False


def call(tool: str) -> str:
    return f'<tool_call>[{{"name": "{tool}'


def edit(path: str) -> str:
    return f"{path}\n```python\nfrom"


TURNS = [
    Turn(
        "agent",
        "Rename the field qty to quantity everywhere. Look at the files first.",
        call("list_files"),
        16,
    ),
    Turn("agent", "inventory.py\nreport.py\ntest_shop.py", call("read_file"), 18),
    Turn("agent", f"inventory.py\n```python\n{INVENTORY}```\nWhat is your plan?", "I will", 32),
    Turn("agent", "Good. Write inventory.py with qty renamed to quantity.", edit("inventory.py"), 194, True),
    Turn("agent", "Saved inventory.py.", call("run_tests"), 16),
    Turn(
        "agent",
        "FAILED test_total_value - AttributeError: 'Item' object has no attribute 'qty'\n1 failed, 3 passed",
        call("start_subagent") + '", "arguments": {"task": "Find',
        20,
    ),
    Turn("subagent", "Find the code that still uses qty.", call("grep"), 16),
    Turn("subagent", "report.py: 2 matches", call("read_file"), 18),
    Turn("subagent", f"report.py\n```python\n{REPORT}```", "The field qty is still used in", 28),
    Turn(
        "agent", "The subagent found qty in report.py, in total_value and low_stock.", call("read_file"), 18
    ),
    Turn(
        "agent",
        f"report.py\n```python\n{REPORT}```\nWrite report.py with qty renamed to quantity.",
        edit("report.py"),
        114,
        True,
    ),
    Turn("agent", "Saved report.py.", call("run_tests"), 16),
    Turn("agent", "4 passed. Tell the user what you changed.", "I renamed", 28),
]
