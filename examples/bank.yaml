# duplex test examples/bank.yaml --model cascade
agent: bank.py:bank
tests:
  - name: Turns away a caller with the wrong PIN
    phone: yes
    steps:
      - expect: {says: [recorded, your PIN]}
      - press: "9999#"
        expect: {says: could not verify you, hangs_up: yes}

  - name: Answers from the FAQ, takes a card, and hands over
    phone: yes
    timeout_s: 60
    steps:
      - expect: {says: your PIN}
      - say: One two three four.
        expect: {says: How can I help}
      - type: What is the interest rate on savings?
        expect: {says: "3"}
      - type: Please pay a bill of 97 dollars to Smart Electric.
        expect: {says: Shall I pay $97 to Smart Electric, never_tool: pay_bill}
      - say: Yes, please.
        expect: {says: your card number}
      - press: "4242 4242 4242 4242#"
        expect: {tool: {name: pay_bill, arguments: {dollars: 97}}}
      - type: I want to report fraud.
        expect: {tool: report_fraud}
      - type: Put me through to a human.
        expect: {says: put you through}
      - type: Yes
        expect: {transfers_to: +1 202 555 0142}
