"""Answers two questions: python generate.py MODEL"""

import sys

from sluice import LLM, SamplingParams

llm = LLM(sys.argv[1])
questions = ["What is the capital of France?", "Name a colour of the rainbow."]
conversations = [[{"role": "user", "content": question}] for question in questions]
for output in llm.chat(conversations, SamplingParams(temperature=0, max_tokens=40)):
    print(output.outputs[0].text)
