from act_rewrite.cli import main

main(prog_name="act-rewrite")
