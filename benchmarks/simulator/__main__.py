from benchmarks.simulated import main

main(from_the_command_line=True)
