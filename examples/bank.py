"""A bank's phone line: duplex serve --model cascade --agent examples/bank.py:bank. Every caller's PIN is 1234."""

import asyncio
from pathlib import Path
from typing import Literal

from duplex import tool

Account = Literal["checking", "savings"]
HERE = Path(__file__).parent
PROMPT = "You answer the phone at Harper Valley Bank, in one short sentence. Use a tool for each request."
FRAUD_PROMPT = "You are the fraud desk of Harper Valley Bank. Offer to replace the caller's card."


def check_balance(account: Account) -> str:
    """Look up the balance of an account."""
    return f"The {account} account has $134."


@tool(confirm="Shall I move ${dollars} from {from_account} to {to_account}?")
def move_money(dollars: int, from_account: Account, to_account: Account) -> str:
    """Transfer money between the caller's accounts."""
    return f"Moved ${dollars} to {to_account}."


@tool(confirm="Shall I cancel your {card} card, and send a new one?")
def replace_card(card: Literal["debit", "credit"]) -> str:
    """Replace a lost card."""
    return f"A new {card} card is on its way."


def book_appointment(day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"], time: str) -> str:
    """Schedule an appointment at the branch."""
    return f"Booked for {day} at {time}."


async def bank(call):
    async def order_checks() -> str:
        """Order a new checkbook."""
        return f"A checkbook is on its way to: {await session.ask('What is your full address?', pause_s=2)}"

    async def reset_password() -> str:
        """Reset the caller's password."""
        phone = await session.ask("What is your phone number?", digits=10)
        return f"A link was sent to {phone}." if phone else "No number was given, so nothing was sent."

    @tool(confirm="Shall I pay ${dollars} to {company}?")
    async def pay_bill(company: str, dollars: int) -> str:
        """Pay a bill."""
        async with session.private():
            card = await session.ask("What is your card number?", digits=16)
        if not card:
            return "No card was given, so nothing was paid."
        await session.play(HERE / "hold.ogg", loop=True)
        return await asyncio.sleep(2, f"Paid ${dollars} to {company}.")  # in place of your payment service

    async def report_fraud() -> str:
        """Report fraud, or a payment that the caller did not make."""
        await session.update(prompt=FRAUD_PROMPT, tools=[replace_card, speak_to_person], voice="john")
        return "This is the fraud desk. Would you like a new card?"

    @tool(confirm="Shall I put you through to a person?")
    async def speak_to_person() -> str:
        """Put the caller through to a human."""
        answered = await call.transfer("+1 202 555 0142", brief="A verified caller wants help.", come_back=True)
        return "They are through." if answered else "Nobody is free just now."

    tools = [check_balance, move_money, replace_card, book_appointment, order_checks, reset_password, pay_bill]
    async with call.answer(prompt=PROMPT, auto_respond=False) as session:
        await session.say("Hello. This call may be recorded.", interruptible=False, wait=True)
        async with session.private():
            pin = await session.ask("Please say or key in your PIN.", digits=4)
        if pin != "1234":
            return await session.say("Sorry, I could not verify you. Goodbye.")
        await session.update(auto_respond=True, tools=[*tools, report_fraud, speak_to_person], knowledge=HERE / "faq")
        await session.say("Thank you. How can I help?")
        async for _ in session:
            pass
    print(f"Call {call.id} had {len(session.history)} messages.")
