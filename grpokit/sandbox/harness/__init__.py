"""The program that runs in two sandboxes at once: one with a model's code, and one with the tests of that code.

The tests call the code through a pipe. So the code never sees what is expected, and has no say in a comparison.
The sandbox holds this folder and nothing else of grpokit, so its imports are relative. It starts twice for
each completion, so it imports little: `typing` alone would add a quarter to its time.
"""
