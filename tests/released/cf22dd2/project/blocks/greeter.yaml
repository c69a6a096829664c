description: Prints a word.
params:
  word: {}
  loud: {type: bool, default: false}
build:
  - copy: {from: greeter/greet, to: /opt/greeter/, mode: 755}
  - run: echo ${{ params.word }} >/opt/greeter/word
  - run: sed -i 's/$/!/' /opt/greeter/word
    when: params.loud
outputs: [/opt/greeter]
