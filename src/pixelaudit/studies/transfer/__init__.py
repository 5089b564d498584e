"""Do a run's examples fool other models too?"""
