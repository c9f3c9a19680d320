name: rgcspelan
