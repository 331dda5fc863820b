# Every key that the release's manual shows.
version: 1
agent: clinic.py:clinic
tests:
  - name: Books a visit
    timeout_s: 40
    options:
      prompt: Sé breve.
      voice: john
      mode: turn
      language: es
      lora: clinic
      seed: 7
      metadata: {zip: 01234}
    steps:
      - expect: {says: Elm Street Dental}
      - say: Sorry, please book a visit on Friday for Anna.
        over_agent_ms: 200
        expect:
          hears: [Friday, Anna]
          interrupted: true
          tool: [free_times, {name: book, arguments: {day: Friday, hour: 9}}]
          never_says: cannot
          within_ms: 15000
      - play: thanks.wav
        expect: {interrupted: false, never_tool: book}
      - type: No
        expect: {hangs_up: true}
  - name: Has only what is required
    steps: [type: Hello]
