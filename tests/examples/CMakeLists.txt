allstep_pytest(test_examples.py)
